"""The HTTP API: its operations, the dispatcher that runs them, and the adapters over them."""
