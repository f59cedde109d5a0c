"""Files that people type: YAML, JSON and TOML, with errors that name the line and the fix."""
