"""The one writer of sandbox state, and the reconciler."""
