"""E2B's HTTP API, translated onto the same admission, lifecycle and execution as ours."""
