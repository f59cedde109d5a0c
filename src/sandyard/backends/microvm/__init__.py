"""The `microvm` driver runs each sandbox in a small virtual machine."""
