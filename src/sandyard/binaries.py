"""Where the launcher and the guest are."""

import platform
from pathlib import Path
from typing import Literal

from sandyard.model.validation import normalize_arch


def host_arch() -> str:
    return normalize_arch(platform.machine())


def binary(program: Literal["launcher", "guest"], arch: str | None = None) -> Path:
    return Path(__file__).parent / "_native" / (arch or host_arch()) / f"sandyard-{program}"
