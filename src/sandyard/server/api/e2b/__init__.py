"""Serves E2B's HTTP API by translating each call into the operations of `api/v1`."""
