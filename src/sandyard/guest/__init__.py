"""The server's end of the guest protocol."""
