"""Harbor's environment: `harbor run -e sandyard.integrations.harbor:SandyardEnvironment`."""

from sandyard.integrations.common import needs_extra

with needs_extra("harbor"):
    from sandyard.integrations.harbor.environment import SandyardEnvironment

__all__ = ["SandyardEnvironment"]
