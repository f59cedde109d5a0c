"""Errors as values in a user's own program."""

from dataclasses import asdict, dataclass

from pydantic import BaseModel

from sandyard import ErrorCode, SandyardError


def test_a_users_model_or_dataclass_holds_an_error_whole():
    class Outcome(BaseModel, arbitrary_types_allowed=True):
        error: SandyardError

    @dataclass
    class Attempt:
        error: SandyardError

    error = SandyardError(ErrorCode.CONFLICT, "changed", "it changed", details=None)
    assert Outcome(error=error).error is error
    assert asdict(Attempt(error))["error"].info() == error.info()
