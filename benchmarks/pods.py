"""Starts and commands on the `kubernetes` driver, side by side with the raw Kubernetes API."""

import asyncio
import json
import random
import ssl
import sys
import tempfile
import time
from pathlib import Path

import aiohttp
from measuring import compare, timed

from sandyard import Client

sys.path.append(str(Path(__file__).parent.parent / "tests"))
from support.cluster import BASE, NAMESPACE, Cluster, running_cluster
from support.engines import busybox_root

ROUNDS = 30


class RawKubernetes:
    """No models and kept connections, so that the peer pays for nothing but the cluster."""

    def __init__(self, cluster: Cluster, session: aiohttp.ClientSession) -> None:
        self._session = session
        self._pods = f"https://127.0.0.1:{cluster.port}/api/v1/namespaces/{NAMESPACE}/pods"

    @classmethod
    async def open(cls, cluster: Cluster) -> "RawKubernetes":
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=cluster.authority))
        headers = {"Authorization": f"Bearer {cluster.token}"}
        return cls(cluster, aiohttp.ClientSession(connector=connector, headers=headers, raise_for_status=True))

    async def _events(self, pod: dict) -> aiohttp.ClientResponse:
        about = pod["metadata"]
        query = {"fieldSelector": f"metadata.name={about['name']}", "resourceVersion": about["resourceVersion"]}
        return await self._session.get(self._pods, params=query | {"watch": "1"})

    async def start(self) -> str:
        """A pod with every default, until it is Ready."""
        container = {"name": "main", "image": BASE, "command": ["sleep", "3600"]}
        spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
        async with self._session.post(self._pods, json={"metadata": {"generateName": "bare-"}, "spec": spec}) as made:
            pod = await made.json()
        async with await self._events(pod) as events:
            async for line in events.content:
                conditions = json.loads(line)["object"]["status"].get("conditions", [])
                if any((each["type"], each["status"]) == ("Ready", "True") for each in conditions):
                    return pod["metadata"]["name"]
        raise AssertionError("the pod never became ready")

    async def run_true(self, name: str) -> None:
        url = f"{self._pods}/{name}/exec?command=true&stdout=true"
        async with self._session.ws_connect(url, protocols=["v4.channel.k8s.io"]) as socket:
            while (data := await socket.receive_bytes())[0] != 3 or len(data) == 1:
                pass
            assert json.loads(data[1:])["status"] == "Success"

    async def remove(self, name: str) -> None:
        async with self._session.delete(f"{self._pods}/{name}") as removed:
            pod = await removed.json()
        async with await self._events(pod) as events:
            while json.loads(await events.content.readline())["type"] != "DELETED":
                pass

    async def close(self) -> None:
        await self._session.close()


def out_of_step() -> None:
    """A node looks at its containers once a second, and a removal ends just after that."""
    time.sleep(random.random())


def starts(client: Client, raw: RawKubernetes, loop: asyncio.Runner, title: str, rounds: int, **request: str) -> None:
    def ours() -> float:
        out_of_step()
        start = time.perf_counter()
        with client.create(**request):
            return time.perf_counter() - start

    def peer() -> float:
        out_of_step()
        start = time.perf_counter()
        name = loop.run(raw.start())
        took = time.perf_counter() - start
        loop.run(raw.remove(name))
        return took

    compare(f"create on kubernetes, {title}, against a bare pod's time to Ready", ours, peer, 1.3, rounds)


def round_trips(client: Client, raw: RawKubernetes, loop: asyncio.Runner) -> None:
    name = loop.run(raw.start())
    with client.create() as box:
        compare(
            "a command's round trip on kubernetes",
            lambda: timed(lambda: box.exec(["true"], check=True)),
            lambda: timed(lambda: loop.run(raw.run_true(name))),
            0.2,
        )
    loop.run(raw.remove(name))


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name, running_cluster(folder := Path(name)) as cluster:
        (folder / "home").mkdir()
        (folder / "home/config.toml").write_text(cluster.table())
        other = cluster.load("localhost/other:1", busybox_root())
        with Client(home=folder / "home") as client, asyncio.Runner() as loop:
            raw = loop.run(RawKubernetes.open(cluster))
            try:
                round_trips(client, raw, loop)
                starts(client, raw, loop, "a trusted image", ROUNDS)
                starts(client, raw, loop, "any other image", ROUNDS // 3, image=other)
            finally:
                loop.run(raw.close())
                client.stop_server()


if __name__ == "__main__":
    main()
