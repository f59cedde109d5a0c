"""The drivers `e2b` and `bohrium`, which speak E2B's protocol through its SDK."""
