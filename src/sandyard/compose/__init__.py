"""Compose files: reading them as Docker Compose does."""
