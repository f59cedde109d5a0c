"""The SDK. `_async` is its source; scripts/generate-sync writes `_sync` from it, all but `runtime.py`."""
