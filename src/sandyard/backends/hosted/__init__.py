"""Holds what hosted providers' drivers share: calls, probes, and a data plane for those that have no guest."""
