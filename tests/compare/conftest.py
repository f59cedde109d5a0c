import secrets

import pytest

from sandyard.compare import Settings
from sandyard.compare.bench import LABEL, Bench
from sandyard.testing.target import eventually
from support.harness import installation


@pytest.fixture(scope="module")
def yard(module_scratch):
    """One server for a module, whose tests each write their own config."""
    with installation(module_scratch / "compare") as made:
        yield made


@pytest.fixture
def faulty(yard):
    """Makes backends that misbehave, and mends them afterwards so that their sandboxes can go."""
    made = []

    def make(name=None, **keys):
        made.append(yard.faulty(name or f"b{secrets.token_hex(4)}", **keys))
        return made[-1]

    yield make
    for backend in made:
        backend.recover()
        backend.release()
    for info in yard.client.list(include_ended=True) if made else ():
        if info.cleanup != "confirmed":
            box = yard.client.connect(info.id)
            eventually(lambda box=box: box.delete().cleanup == "confirmed")


@pytest.fixture
def bench_on(yard):
    """A bench on the one backend of a config, in its first round."""
    runs = []

    def make(config, burst=4, **settings):
        yard.configure(config)
        runs.append(secrets.token_hex(8))
        bench = Bench(yard.client, yard.client.backends()[0], Settings(**{"timeout": 30} | settings), runs[-1], burst)
        bench.round = 1
        return bench

    yield make
    for run in runs:
        assert yard.client.list(labels={LABEL: run}) == []
