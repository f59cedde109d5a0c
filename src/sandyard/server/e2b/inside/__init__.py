"""Programs that are sent into a sandbox as text."""
