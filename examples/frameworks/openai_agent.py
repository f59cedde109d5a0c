"""python examples/frameworks/openai_agent.py MODEL"""

import sys

from agents import RunConfig, Runner
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.entries import File

from sandyard.integrations.openai_agents import SandyardClient


def add_up(model):
    files = Manifest(entries={"n.txt": File(content=b"40\n2\n")})
    agent = SandboxAgent(name="adder", model=model, default_manifest=files)
    config = RunConfig(sandbox=SandboxRunConfig(client=SandyardClient()), tracing_disabled=True)
    return Runner.run_sync(agent, "What do the numbers in n.txt add up to?", run_config=config).final_output


if __name__ == "__main__":
    print(add_up(sys.argv[1]))
