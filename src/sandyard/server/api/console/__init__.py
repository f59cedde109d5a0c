"""The web console: its files, and the sessions under which its pages call the ordinary API."""
