import json

import pytest

from sandyard import SandyardError
from sandyard.client._sync import runtime
from support.harness import is_settled

pytestmark = pytest.mark.matrix


@pytest.mark.heavy
@pytest.mark.timeout(600)
@pytest.mark.parametrize("side", ["before", "after"])
def test_a_whole_life_with_the_server_killed_at_every_point(own, monkeypatch, side):
    monkeypatch.setattr(runtime, "sleep", lambda _: None)
    [backend] = own.fleet(own.faulty("only"))
    (points := backend.folder / "failpoints").mkdir()

    def announce(*step):
        (points / "next").write_text(json.dumps(step))
        (points / "next").replace(points / "step")

    def step(name, call, *arguments, **options):
        """None if the outcome is unknown for good."""
        announce(name, side)
        for _ in range(10):
            try:
                return call(*arguments, request_id=name, **options)
            except SandyardError as error:
                if error.subtype == "interrupted":
                    return None
                assert not is_settled(error), error
        raise AssertionError(f"{name} never came to an end")

    box = step("create", own.client.create)
    result = step("exec", box.exec, "echo ran >> log; echo out; exit 3")
    step("extend", box.extend, "1h")
    assert [step(name, getattr(box, name)).state for name in ("pause", "stop", "resume")] == [
        "paused",
        "stopped",
        "ready",
    ]
    assert step("move", box.files.move, "log", "moved") is None
    announce("look", "never")
    assert [box.files.read(entry.name) for entry in box.files.list()] == [b"ran\n"]
    assert box.info().expires_at.timestamp() > box.latest.created_at.timestamp() + 3500
    assert (step("delete", box.delete).cleanup, backend.sandboxes()) == ("confirmed", [])
    announce("look", "never")

    for seen in (result, box.process(result.id).wait()):
        assert (seen.exit_code, seen.stdout) == (3, "out\n")
    assert [info.id for info in own.client.list(include_ended=True)] == [box.id]
    states = [event.state for event in box.events() if event.type == "state"]
    assert states == ["requested", "provisioning", "ready", "paused", "stopped", "ready", "deleted"]
    deaths = {path.name for path in points.iterdir()}
    assert len(deaths) > 25
    assert deaths >= {"create create", "exec start", "extend extend", "stop stop", "resume resume", "delete delete"}
