"""The `docker` driver runs sandboxes as containers of a Docker or Podman engine."""
