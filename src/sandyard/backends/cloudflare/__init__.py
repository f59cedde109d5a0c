"""The driver `cloudflare`: shell isolates behind the bridge Worker in `worker/`."""
