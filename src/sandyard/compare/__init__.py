"""Runs the same workloads and checks on each backend, and reports what it saw. docs/compare.md has the rules."""

from sandyard.compare.api import compare
from sandyard.compare.page import page_of
from sandyard.compare.records import BackendResult, Comparison, Finding, Settings, Spread

__all__ = ["BackendResult", "Comparison", "Finding", "Settings", "Spread", "compare", "page_of"]
