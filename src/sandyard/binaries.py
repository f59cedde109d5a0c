"""Locates the native programs: the launcher, the guest agent and a microVM's init."""

import platform
from pathlib import Path
from typing import Literal

from sandyard.model.validation import normalize_arch


def host_arch() -> str:
    return normalize_arch(platform.machine())


def binary(program: Literal["launcher", "guest", "init"], arch: str | None = None) -> Path:
    return Path(__file__).parent / "_native" / (arch or host_arch()) / f"sandyard-{program}"
