"""What every backend must do. Scripts keep to POSIX `sh`, and to programs that BusyBox has."""
