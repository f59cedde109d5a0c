"""How often a pull tries again, with no registry and no pauses."""

from contextlib import nullcontext

import httpx2
import pytest

from sandyard.images import registry
from sandyard.model.image import ImageError, Reference
from sandyard.retrying import Backoff


@pytest.mark.parametrize(
    ("error", "advances", "tries"),
    [(httpx2.ReadError, False, 5), (httpx2.ConnectError, False, 3), (httpx2.ReadError, True, 12)],
)
async def test_only_tries_that_get_no_further_count(monkeypatch, error, advances, tries):
    monkeypatch.setattr(registry, "_BACKOFF", Backoff(first=0, longest=0))
    source = registry.Registry(Reference.parse("registry.invalid/app"), access=None)
    calls = []

    async def call():
        calls.append(None)
        if len(calls) < 12:
            raise error("cut")

    with nullcontext() if advances else pytest.raises(ImageError, match="cannot be reached"):
        await source._retry(call, lambda: len(calls) if advances else 0)
    assert len(calls) == tries
