"""Images from a Dockerfile, with no Docker."""
