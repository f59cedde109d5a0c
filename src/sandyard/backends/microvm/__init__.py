"""A small virtual machine for each sandbox."""
