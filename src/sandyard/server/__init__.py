"""Wires the parts together, and serves them over HTTP."""
