"""This package is the server's end of the guest protocol, which docs/protocol.md describes."""
