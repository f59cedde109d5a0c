"""Decides what callers may do, and records it. It holds no connection to a sandbox."""
