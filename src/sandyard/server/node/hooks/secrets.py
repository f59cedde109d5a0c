"""Puts a sandbox's secrets and its inherited key into each of its boots, and keeps them out of its output."""

from sandyard.backends.contract import Driver
from sandyard.model.errors import SandyardError, invalid
from sandyard.model.sandbox import INJECTION_FAILED
from sandyard.model.secrets import API_HOST, FOLDER, KEY_FILE, broker_host
from sandyard.server.control.keyring import Keyring
from sandyard.server.control.vault import Vault
from sandyard.server.node.connection import SandboxConnection
from sandyard.server.node.hooks.base import Hook, SetupError
from sandyard.server.node.masking import hidden_values
from sandyard.server.node.unrecorded import write_private_file


class SecretsHook(Hook):
    def __init__(self, vault: Vault, keyring: Keyring) -> None:
        self._vault = vault
        self._keyring = keyring

    async def before_ready(self, connection: SandboxConnection, driver: Driver) -> None:
        record = connection.record
        assert record.placement
        try:
            wanted = [self._vault.find(record.tenant, name) for name in record.request.secrets]
            if any(each.host for each in wanted) and not record.offers("gateway"):
                raise invalid(f"backend {record.placement.backend} has no gateway to broker a secret")
            files = {f"{FOLDER}/{each.name}": self._vault.value(each) for each in wanted if not each.host}
            if record.request.inherit_auth:
                key = self._vault.inherited_key(record.id, connection.plane.boot_id)
                await self._keyring.add_inherited(record, key)
                files[KEY_FILE] = key.encode()
            for path, data in files.items():
                await write_private_file(connection, path, data)
        except SandyardError as error:
            message = f"its {'key' if record.request.inherit_auth else 'secrets'} could not be put in: {error.message}"
            raise SetupError(message, INJECTION_FAILED) from None

    def on_connect(self, connection: SandboxConnection, driver: Driver) -> None:
        record = connection.record
        for name in self._vault.brokered(record.tenant, record.request.secrets):
            connection.env[f"{name}_URL"] = f"http://{broker_host(name)}"
        if record.request.inherit_auth:
            connection.env |= {"SANDYARD_URL": f"http://{API_HOST}", "SANDYARD_API_KEY_FILE": KEY_FILE}
        connection.hidden = hidden_values(self._vault, record, connection.plane.boot_id)
