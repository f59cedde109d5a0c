"""The `kubernetes` driver runs each sandbox as a pod."""
