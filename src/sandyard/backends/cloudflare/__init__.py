"""The `cloudflare` driver runs shell isolates behind the bridge Worker in `worker/`."""
