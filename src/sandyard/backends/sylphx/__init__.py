"""The `sylphx` driver runs each sandbox in a lease, which is a virtual machine at Sylphx for a bounded time."""
