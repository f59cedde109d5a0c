"""One HTTP request, and the ways in which it can fail, whatever carries it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Head:
    method: str
    target: str
    headers: dict[str, str]
    write_timeout: float
    read_timeout: float | None


class BrokenStreamError(Exception):
    """The request may have arrived, but its answer did not, or not all of it."""

    def __init__(self, cause: object, *, hopeless: bool = False) -> None:
        super().__init__(str(cause) or type(cause).__name__)
        self.hopeless = hopeless  # it timed out, or would fail the same way again


class NoConnectionError(BrokenStreamError):
    """Nothing was sent."""
