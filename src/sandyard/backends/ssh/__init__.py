"""Namespaces on another machine, reached over SSH."""
