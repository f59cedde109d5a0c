"""Programs that are sent into a sandbox as text. They need only Python 3.8 and its standard library."""
