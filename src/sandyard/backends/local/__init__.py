"""The `local` driver runs sandboxes in Linux namespaces on this machine."""
