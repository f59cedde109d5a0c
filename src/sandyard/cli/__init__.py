"""The `sandyard` command. Each command parses, calls the SDK and renders."""
