import json
from pathlib import Path

import pytest

from sandyard import Client
from sandyard.home import Home
from sandyard.testing.target import Target, eventually


def test_a_sandbox_from_a_warm_pool_is_like_any_other(
    target: Target, scratch: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    target.need_shell()
    request, config = {key: value for key, value in target.request.items() if value}, Home.locate(target.home).config
    pool = {key: value for key, value in request.items() if key != "confirm"} | {"size": 1, "accept_cost": True}
    lines = ["[pools.conformance]", *(f"{key} = {json.dumps(value)}" for key, value in pool.items())]
    (scratch / "config.toml").write_text("\n".join([config.read_text("utf-8-sig") if config.exists() else "", *lines]))
    monkeypatch.setenv("SANDYARD_CONFIG", str(scratch / "config.toml"))

    def is_full() -> bool:
        [info] = (each for each in client.pools() if each.name == "conformance")
        target.need("a price" not in (info.problem or ""), "a price, which a pool needs where the provider bills")
        assert not info.problem, info.problem
        return info.ready == 1

    try:
        with Client(home=target.home) as client:
            eventually(is_full, 150)
            with client.create(**request, ttl="10m", env={"LATE": "given"}) as box:
                box.files.write("note", "mine")
                info = box.info()
                assert info.pool == "conformance" and info.expires_at and info.ready_at
                assert (info.expires_at - info.ready_at).total_seconds() == pytest.approx(600, abs=0.1)
                assert target.prepared(box).exec("cat note; echo $LATE").stdout == "minegiven\n"
            assert box.latest.cleanup == "confirmed"
    finally:
        target.client.pools()  # which takes the server back to a config without it
