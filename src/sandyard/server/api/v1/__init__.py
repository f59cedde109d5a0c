"""Sandyard's own operations. A handler's docstring is its description in OpenAPI."""
