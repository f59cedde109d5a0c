"""The same workloads on several backends, side by side."""
