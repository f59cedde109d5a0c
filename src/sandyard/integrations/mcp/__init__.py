"""An MCP server whose tools can do no more than its operator allowed at its start."""
