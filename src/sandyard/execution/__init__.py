"""Processes and files in a ready sandbox."""
