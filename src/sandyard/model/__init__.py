"""Data and rules that the server and its clients share. No I/O."""
