import pytest

from sandyard import Client
from support import registry as registries
from support.harness import free_port


@pytest.fixture(scope="module")
def registry(module_scratch):
    with registries.registry(module_scratch / "registry") as made:
        yield made


@pytest.fixture
def proxy(registry):
    with registries.proxy_to(registry) as made:
        yield made


@pytest.fixture(scope="module")
def offline_server(module_scratch, new_home):
    """Its proxy is a closed port, so it reaches only loopback. It looks for Podman's files in its `user` folder."""
    user = module_scratch / "user"
    variables = {"XDG_RUNTIME_DIR": user / "run", "XDG_CONFIG_HOME": user / "config"}
    with new_home(module_scratch / "offline") as made:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in (variables | {"https_proxy": f"http://127.0.0.1:{free_port()}", "no_proxy": ""}).items():
                patch.setenv(name, str(value))
            made.server()
        made.user = user
        yield made


@pytest.fixture
def offline(offline_server):
    offline_server.configure("")
    return offline_server


@pytest.fixture
def new_client(offline, monkeypatch):
    """Gives a client of `offline` that has these variables set, or with None unset."""
    clients = []

    def make(tenant=None, **variables):
        for name, value in variables.items():
            monkeypatch.delenv(name, raising=False) if value is None else monkeypatch.setenv(name, str(value))
        clients.append(Client(home=offline.home, tenant=tenant))
        return clients[-1]

    yield make
    for client in clients:
        client.close()
