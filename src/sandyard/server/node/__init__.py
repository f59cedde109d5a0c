"""Acts on sandboxes. Each one that this server serves has a runner, which owns it."""
