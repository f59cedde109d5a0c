"""python examples/frameworks/smol_agent.py MODEL, with the variables of docs/e2b.md"""

import sys

from smolagents import CodeAgent, InferenceClientModel


def add_up(model):
    with CodeAgent([], model, executor_type="e2b", verbosity_level=0) as agent:
        return agent.run("What do the numbers add up to?", additional_args={"numbers": [40, 2]})


if __name__ == "__main__":
    print(add_up(InferenceClientModel(sys.argv[1])))
