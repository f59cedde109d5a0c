"""The `bohrium` driver speaks an older form of E2B's protocol for sandboxes, and Bohrium's own REST for the rest."""

from sandyard.backends.e2b.bohrium.driver import BohriumDriver

__all__ = ["BohriumDriver"]
