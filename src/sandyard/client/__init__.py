"""The Python SDK. scripts/generate-sync writes `_sync` from `_async`, except for `runtime.py`."""
