"""OCI images: fetching, verifying, keeping and unpacking them."""
