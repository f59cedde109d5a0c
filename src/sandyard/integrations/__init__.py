"""Sandyard for agents and their frameworks, built on the SDK alone."""
