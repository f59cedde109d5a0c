"""Carries a sandbox's traffic out, by rules that are pushed to it. It cannot reach the store, and fails closed."""
