"""These programs are sent into a sandbox as text."""
