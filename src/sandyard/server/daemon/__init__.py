"""The server's process: it builds the parts, listens, and runs the background work."""
