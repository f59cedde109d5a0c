"""A dataset's own token. The store has only a salted hash of it."""

import asyncio
import hashlib
import hmac
import secrets

from sandyard.admission.identity import denied
from sandyard.model.access import Caller
from sandyard.store.datasets import DatasetRecord


async def hashed(token: str, salt: str | None = None) -> str:
    salt = salt or secrets.token_hex(16)
    digest = await asyncio.to_thread(hashlib.scrypt, token.encode(), salt=salt.encode(), n=1 << 14, r=8, p=1)
    return f"{salt}:{digest.hex()}"


async def check(caller: Caller, record: DatasetRecord) -> None:
    if not record.token:
        return
    for token in caller.dataset_tokens:
        if hmac.compare_digest(await hashed(token, record.token.partition(":")[0]), record.token):
            return
    why = "the one that was given is not it" if caller.dataset_tokens else "no key stands in for that"
    message = f"dataset {record.name} needs its own token, and {why}; give --dataset-token-env VARIABLE"
    raise denied("dataset_token", message)
