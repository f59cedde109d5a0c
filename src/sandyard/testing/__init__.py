"""The conformance suite, for any driver's author: `python -m sandyard.testing --help`."""
