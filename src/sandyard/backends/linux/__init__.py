"""Builds sandboxes from Linux namespaces with the launcher, for the `local`, `host`, `ssh` and `microvm` drivers."""
