"""python examples/frameworks/deep_agent.py PROVIDER:MODEL"""

import sys

from deepagents import create_deep_agent

from sandyard import Sandbox
from sandyard.integrations.deepagents import SandyardBackend


def add_up(model):
    with Sandbox.create() as box:
        box.files.write("n.txt", "40\n2\n")
        agent = create_deep_agent(model, backend=SandyardBackend(box))
        return agent.invoke({"messages": "What do the numbers in /workspace/n.txt add up to?"})["messages"][-1].text


if __name__ == "__main__":
    print(add_up(sys.argv[1]))
