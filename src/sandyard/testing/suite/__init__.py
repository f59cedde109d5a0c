"""The tests that every backend must pass. Scripts keep to POSIX `sh`, and to programs that BusyBox has."""
