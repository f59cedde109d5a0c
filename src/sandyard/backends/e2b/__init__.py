"""The drivers `e2b` and `bohrium` speak E2B's protocol through its SDK."""
