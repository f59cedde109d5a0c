"""Terminal-Bench through Harbor, on Sandyard and on Docker. docs/benchmarks.md describes the method."""
