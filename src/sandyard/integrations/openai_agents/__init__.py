"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=SandyardClient())`."""

from sandyard.integrations.common import needs_extra

with needs_extra("openai-agents"):
    from .client import SandyardClient, SandyardOptions
    from .session import SandyardSession, SandyardSessionState

__all__ = ["SandyardClient", "SandyardOptions", "SandyardSession", "SandyardSessionState"]
