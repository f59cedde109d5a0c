"""Sandboxes in Linux namespaces on this machine."""
