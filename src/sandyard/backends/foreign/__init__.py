"""Attaches a container that Sandyard did not make. The `docker` and `kubernetes` drivers share this."""
