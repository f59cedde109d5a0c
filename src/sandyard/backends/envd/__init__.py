"""Runs our guest through envd, the agent in the sandboxes of every provider that speaks E2B's protocol."""
