import json

import pytest

from sandyard import Client
from sandyard.tasks import run_task
from sandyard.testing.target import eventually
from support.harness import Served, refusal
from support.tasks import task

VALUE = "hush-3c1f9a7e55"


@pytest.fixture(autouse=True)
def token(monkeypatch):
    monkeypatch.setenv("TOKEN", VALUE)


def holders(folder):
    files = (path for path in folder.rglob("*") if "templates" not in path.parts and path.is_file())
    return [path for path in files if VALUE.encode() in path.read_bytes()]


def test_a_secret_is_in_a_tmpfs_or_one_commands_environment_and_in_no_record(table, own, scratch):
    own.configure(table)
    (scratch / "saved").write_bytes(f"\ufeff{VALUE}\r\n".encode())
    assert (
        own.cli("secret", "set", "TOKEN").returncode
        == own.cli("secret", "set", "SAVED", "--from-file", scratch / "saved").returncode
        == 0
    )
    box = own.client.create(secrets=["TOKEN"])
    backwards = 'python3 -c "import sys; print(sys.stdin.read()[::-1], end=str())"'
    for _ in range(2):
        assert box.exec(f"{backwards} < /run/secrets/TOKEN; stat -fc %T /run/secrets").stdout == f"{VALUE[::-1]}tmpfs\n"
        box.stop()
        box.resume()
    assert box.exec(f'printf %s "$SAVED" | {backwards}', secrets="SAVED").stdout == VALUE[::-1]
    assert box.exec('echo "$SAVED$TOKEN"; cat /run/secrets/TOKEN', user="nobody").stdout == "\n"
    assert box.exec("cat /run/secrets/TOKEN").stdout == "*" * len(VALUE)
    report = run_task(task({"run": "echo $SAVED; echo > out", "secrets": "SAVED"}), scratch / "out", client=own.client)
    assert (report.outcome, holders(own.home), holders(scratch / "out")) == ("succeeded", [], [])


def test_no_part_of_a_value_shows_in_long_output_or_after_it_was_replaced(own, monkeypatch):
    own.client.secrets.set("TOKEN")
    box, other = own.client.create(secrets="TOKEN"), own.client.create()
    many = "yes $(cat /run/secrets/TOKEN) | head -n 50000"
    assert set(box.exec(many).stdout.splitlines()) == {"*" * len(VALUE)}
    running = other.spawn("echo $TOKEN; sleep 100", secrets="TOKEN")
    next(running.stream())
    monkeypatch.setenv("TOKEN", "another-value")
    own.client.secrets.set("TOKEN")
    own.client.secrets.delete("TOKEN")
    own.cli("server", "stop")
    assert box.exec("cat /run/secrets/TOKEN").stdout == "*" * len(VALUE)
    assert next(running.stream(cursor=1)).data == b"*" * (len(VALUE) - 1) + b"\n"
    assert own.client.secrets.list() == []


def test_a_value_is_never_an_argument_and_never_quoted(own):
    for arguments in (
        ["secret", "set", "A", VALUE],
        ["secret", "set", f"A={VALUE}"],
        ["secret", "set", "A", "--from-env", VALUE],
        ["create", "--secret", f"A={VALUE}"],
    ):
        done = own.cli(*arguments)
        assert (done.returncode, VALUE in done.stdout + done.stderr) == (2, False), done.stderr
    assert (refusal(own.client.create, secrets="MISSING").subtype, own.client.list(include_ended=True)) == (
        "secret_not_found",
        [],
    )
    own.client.secrets.set("TOKEN")
    with Client(home=own.home, tenant="other") as other:
        assert (other.secrets.list(), refusal(other.create, secrets="TOKEN").subtype) == ([], "secret_not_found")


def test_a_brokered_secret_reaches_only_its_host_and_never_the_sandbox(own, world):
    world.names["misnamed.test"] = ["11.0.0.1"]
    own.cli(
        "secret", "set", "MY_API", "--from-env", "TOKEN", "--host", "https://api.site.test", "--header", "X-Key: k={}"
    )
    own.client.secrets.set("WRONG", from_env="TOKEN", host="misnamed.test")
    box = own.client.create(secrets=["MY_API", "WRONG"])

    def curl(arguments):
        return box.exec(f"curl -sS {arguments}").stdout

    echoed = json.loads(curl("$MY_API_URL/echo -d sent -H 'Host: evil.site.test' -H 'X-Key: mine'"))
    assert (echoed["body"], echoed["X-Key"]) == ("sent", "k=" + "*" * len(VALUE))
    assert curl("$MY_API_URL/ $MY_API_URL/") == "hello\n" * 2
    assert "not trusted" in curl("$WRONG_URL")
    assert "would send the secret back" in curl("-X TRACE $MY_API_URL/echo")
    assert "valid HTTP" in curl("$MY_API_URL --request-target http://evil.site.test/")
    assert curl("http://api.site.test") == ""
    assert [(each["Host"], each["X-Key"]) for each in world.requests] == [("api.site.test", f"k={VALUE}")] * 3
    assert box.exec("ls /run/secrets; env | grep -c hush").stdout == "0\n"
    assert "never enters" in refusal(box.exec, "env", secrets="MY_API").message
    assert "call http://my-api" in box.exec("curl https://my-api.secret.internal").denials[0].message
    for size in range(16_100, 16_500, 9):  # one of these puts the value across two TLS records
        assert "hush" not in curl(f"$MY_API_URL/echo -H 'A: {'a' * size}'")
    assert refusal(own.client.secrets.set, "MY_API", from_env="TOKEN").subtype == "secret_brokered"
    assert "host alone" in refusal(own.client.secrets.set, "TOKEN", host="https://a.site.test/v1").message
    assert own.client.secrets.set("MY_API", from_env="TOKEN", host="api.site.test:443").header == "X-Key: k={}"
    own.client.secrets.delete("MY_API")
    assert "no longer brokered" in curl("$MY_API_URL")

    own.configure('[policy]\nnetworks = ["none"]')
    assert refusal(own.client.create, secrets="WRONG").code == "POLICY_DENIED"
    assert refusal(own.client.secrets.set, "TOKEN", host="a.site.test").code == "POLICY_DENIED"


def api(box, method, path, body=None, key="$(cat $SANDYARD_API_KEY_FILE)"):
    options = f"-H 'Content-Type: application/json' -d '{json.dumps(body)}'" if body is not None else ""
    options += f' -H "Authorization: Bearer {key}"' if key else ""
    answer = json.loads(box.exec(f"curl -sS -X {method} {options} $SANDYARD_URL/v1{path}", check=True).stdout)
    return answer["error"]["code"] if answer.get("error") else answer


def test_an_inherited_key_is_no_stronger_cannot_renew_itself_and_dies_with_its_sandbox(own):
    with Served(own) as served:
        admin = served.client(role="admin", ttl="30m", permissions=["admin", "create", "exec", "read", "readiness"])
        box, sibling = (admin.create(inherit_auth=True, confirm_inherit_auth=True) for _ in range(2))
        assert api(box, "GET", "/readiness")["permissions"] == ["readiness", "read", "create", "exec"]
        assert api(box, "GET", "/readiness", key=None) == "UNAUTHENTICATED"
        child = api(box, "POST", "/sandboxes", {})
        assert (
            child["tenant"],
            admin.connect(child["sandbox_id"]).exec("ls /run/secrets; echo $SANDYARD_URL").stdout,
        ) == ("acme", "\n")
        for method, path, body in [
            ("POST", "/keys", {}),
            ("POST", "/sandboxes", {"inherit_auth": True}),
            ("POST", f"/sandboxes/{sibling.id}/exec", {"command": "true"}),
        ]:
            assert api(box, method, path, body) == "PERMISSION_DENIED"
        assert len({key.expires_at for key in admin.keys.list()}) == 1
        path = "/run/secrets/sandyard-api-key"
        assert refusal(served.client(role="viewer").connect(box.id).files.read, path).code == "PERMISSION_DENIED"

        with (
            Client(served.url, box.files.read_text(path)) as first,
            Client(served.url, sibling.files.read_text(path)) as second,
        ):
            assert first.list() and second.list() and "sy_" not in box.exec(f"cat {path}").stdout
            box.stop()
            box.resume()
            assert (refusal(first.list).code, api(box, "GET", "/readiness")["tenant"]) == ("UNAUTHENTICATED", "acme")
            own.client.keys.revoke(admin.readiness().key_id)
            assert refusal(second.list).code == "UNAUTHENTICATED"


def test_if_injection_fails_the_sandbox_is_deleted(own):
    own.home.mkdir()
    (own.home / "secrets.key").write_text("short")
    code, answer = own.json("create", "--inherit-auth", "--confirm-inherit-auth")
    assert (code, answer["error"]["code"], answer["error"]["effect"]) == (3, "PARTIAL_FAILURE", "applied")
    eventually(lambda: own.client.connect(answer["error"]["sandbox_id"]).latest.cleanup == "confirmed")
    assert ([*own.home.glob("local/sandboxes/*")], own.client.keys.list()) == ([], [])
