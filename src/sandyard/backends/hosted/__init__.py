"""What drivers share whose data plane is a provider's own request and response API, with no guest."""
