"""Defines the config keys of an `ssh` backend."""

import re
from typing import Annotated, Literal

import asyncssh
from pydantic import AfterValidator, Field, field_validator

from sandyard.backends.limits import DefaultLimits
from sandyard.model.units import Duration

MAX_KEEPALIVE = 15  # the multiplexer exits after a minute of silence


def _check_path(path: str) -> str:
    if not (0 < len(path) <= 1000 and path.isprintable()):
        raise ValueError("a path has 1 to 1,000 printable characters")
    return path


def _check_file(path: str) -> str:
    if not path.startswith(("/", "~")):
        raise ValueError("write a path that starts with / or ~")
    return path


_Path = Annotated[str, AfterValidator(_check_path)]
_File = Annotated[_Path, AfterValidator(_check_file)]


class SshOptions(DefaultLimits):
    host: str
    port: int | None = Field(default=None, ge=1, le=65535)
    user: str | None = None
    identity_file: _File | None = None
    agent: _File | Literal[False] | None = None
    known_hosts: _File | None = None
    host_key: str | None = Field(default=None, max_length=65536)
    ssh_config: _File | Literal[False] | None = None
    folder: _Path = ".local/state/sandyard-ssh"
    connect_timeout: Duration = 15.0
    keepalive: Duration = 10.0

    @field_validator("host")
    @classmethod
    def _check_host(cls, host: str) -> str:
        if not re.fullmatch(r"[\w:][\w.:%-]{0,252}", host, re.ASCII) or host.count(":") == 1:
            raise ValueError(
                "write a name, an address or a Host of ~/.ssh/config; `user` and `port` are keys of their own"
            )
        return host

    @field_validator("user")
    @classmethod
    def _check_user(cls, user: str | None) -> str | None:
        if user is not None and not re.fullmatch(r"\w[\w.@-]{0,254}", user, re.ASCII):
            raise ValueError("a user's name has up to 255 letters, digits and _ . @ -")
        return user

    @field_validator("host_key")
    @classmethod
    def _check_host_key(cls, lines: str | None) -> str | None:
        try:
            if lines is not None and not public_keys(lines):
                raise ValueError
        except ValueError:
            raise ValueError(
                "write the whole public key, as in the host's /etc/ssh/ssh_host_ed25519_key.pub, and not a fingerprint"
            ) from None
        return lines

    @field_validator("folder")
    @classmethod
    def _check_folder(cls, folder: str) -> str:
        if re.match(r"~[^/]", folder):
            raise ValueError("~ cannot name another account's home; write the whole path")
        return folder

    @field_validator("keepalive")
    @classmethod
    def _check_keepalive(cls, seconds: float) -> float:
        if not 0.1 <= seconds <= MAX_KEEPALIVE:
            raise ValueError(f"it must be from 0.1 to {MAX_KEEPALIVE} seconds")
        return seconds


def public_keys(lines: str) -> list[asyncssh.SSHKey]:
    return [asyncssh.import_public_key(line.strip()) for line in lines.splitlines() if line.strip()]
