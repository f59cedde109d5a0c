"""What the drivers of hosted providers share: calls and probes, and a data plane for those that have no guest."""
