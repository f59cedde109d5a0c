"""Configs that reach no cluster."""

import http.server
import json
import threading

from support.harness import refusal


def kubeconfig(server):
    contexts, clusters = [{"name": "a", "context": {"cluster": "a"}}], [{"name": "a", "cluster": {"server": server}}]
    return json.dumps({"current-context": "a", "contexts": contexts, "clusters": clusters})


def test_a_kubeconfig_that_cannot_be_used_is_named(own, scratch):
    (scratch / "closed").write_text(kubeconfig("https://127.0.0.1:1"))
    (scratch / "garbled").write_text("{[")
    cases = {
        "missing": ("missing", "", "missing cannot be used: there is no such file"),
        "garbled": ("garbled", "", "garbled cannot be used"),
        "context": ("closed", 'context = "other"', "name other"),
        "closed": ("closed", "", "the cluster did not answer: Cannot connect to host 127.0.0.1:1"),
    }
    table = '[backends.{}]\ndriver = "kubernetes"\nkubeconfig = "{}"\n{}\n'
    own.configure("".join(table.format(name, scratch / file, more) for name, (file, more, _) in cases.items()))
    for backend in own.client.backends():
        assert cases[backend.name][2] in backend.capabilities.problem.detail
    assert refusal(own.client.create).subtype == "backend_down"


class StandIn(http.server.BaseHTTPRequestHandler):
    """An API server that has everything but the StorageClass `mistyped`, and hides the one named `hidden`."""

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status = {"mistyped": 404, "hidden": 403}.get(self.path.rpartition("/storageclasses/")[2], 200)
        found = {"metadata": {"uid": "1"}, "spec": {}, "items": []}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(found if status == 200 else {"reason": "NotFound", "message": "no"}).encode())

    do_POST = do_GET


def test_a_storage_class_that_does_not_exist_is_named(own, scratch):
    with http.server.HTTPServer(("127.0.0.1", 0), StandIn) as api:
        threading.Thread(target=api.serve_forever, args=[0.05], daemon=True).start()
        (scratch / "config").write_text(kubeconfig(f"http://127.0.0.1:{api.server_port}"))
        table = '[backends.{0}]\ndriver = "kubernetes"\nkubeconfig = "{1}"\nstorage_class = "{0}"\n'
        own.configure("".join(table.format(name, scratch / "config") for name in ("fast", "mistyped", "hidden")))
        found = {each.name: each.capabilities for each in own.client.backends()}
        api.shutdown()
    assert [can.problem for can in found.values()] == [None] * 3
    checks = {name: check for name, can in found.items() for check in can.checks if check.name == "storage"}
    assert {name: check.ok for name, check in checks.items()} == {"fast": True, "mistyped": False}
    assert "no StorageClass mistyped" in checks["mistyped"].detail
