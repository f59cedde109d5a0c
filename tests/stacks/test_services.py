"""The keys of a service mean what they mean on Docker."""

import pytest

from sandyard.testing.target import eventually
from support.harness import refusal
from support.stacks import IDLE, compose_file, output_of, web


def test_a_services_settings_reach_its_processes(place, scratch):
    (scratch / "app.env").write_text("FROM_FILE=one\n")
    (scratch / ".env").write_text("FILLED=two\n")
    (scratch / "token").write_text("hunter2-hunter2")
    path = compose_file(
        scratch,
        """
        services:
          app:
            image: busybox:1
            entrypoint: [sh, -c]
            command: ['echo $$(id -u) $$(pwd) $$(hostname) $$FROM_FILE $$STATED $$(ulimit -n); exec sleep 600']
            user: ada
            working_dir: /work/here
            hostname: box
            env_file: app.env
            environment: {STATED: "${FILLED}"}
            ulimits: {nofile: 333}
            cap_drop: [ALL]
            shm_size: 3m
            tmpfs: /scratch:size=2m
            configs: [{source: settings, target: /etc/app.conf}]
            secrets: [token]
        configs: {settings: {content: "level=3"}}
        secrets: {token: {file: ./token}}
        """,
    )
    with place.client.stacks.up(path) as stack:
        app = stack["app"]
        assert eventually(lambda: output_of(app)) == "1000 /work/here box one two 333\n"
        assert app.exec("df -k /dev/shm /scratch | awk 'NR>1 {print $2}'").stdout.split() == ["3072", "2048"]
        assert app.exec("cat /etc/app.conf; wc -c </run/secrets/token").stdout == "level=315\n"
        user = "root" if place.client.backends()[0].capabilities.users else None
        assert app.exec("grep CapEff /proc/self/status", user=user).stdout.split()[1] == "0" * 16


def test_dependencies_order_the_start_and_share_a_volume(place, scratch):
    shared = {"volumes": ["data:/data"]}
    needs = {"seed": {"condition": "service_completed_successfully"}, "web": {"condition": "service_healthy"}}
    command = ["sh", "-c", "cat /data/seed; wget -qO- web; exec sleep 600"]
    services = {
        "seed": {**IDLE, **shared, "command": ["sh", "-c", "sleep 0.3; echo seeded >/data/seed"]},
        "web": web("served"),
        "app": {**IDLE, **shared, "command": command, "depends_on": needs},
    }
    with place.client.stacks.up(compose_file(scratch, services=services, volumes={"data": {}})) as stack:
        eventually(lambda: output_of(stack["app"]) == "seeded\nserved\n")
        stack["app"].exec("echo kept >/data/more", check=True)
        stack.stop()
        stack.resume()
        assert stack["app"].exec("cat /data/more").stdout == "kept\n"


def test_a_service_that_fails_is_restarted_as_often_as_it_asks(place, scratch):
    command = ["sh", "-c", "echo run >>/runs; exit 1"]
    path = compose_file(scratch, services={"app": {**IDLE, "command": command, "restart": "on-failure:2"}})
    with place.client.stacks.up(path) as stack:
        eventually(lambda: stack["app"].exec("cat /runs").stdout == "run\n" * 3)


def test_a_service_is_built_and_gets_its_files(place, scratch):
    (scratch / "Dockerfile").write_text('FROM busybox:1\nARG WORD\nRUN echo $WORD >/built\nCMD ["sleep", "600"]\n')
    (scratch / "site").mkdir()
    (scratch / "site/page").write_text("page\n")
    (scratch / "one.conf").write_text("conf\n")
    app = {
        "build": {"context": ".", "args": {"WORD": "hello"}},
        "volumes": ["./site:/site:ro", "./one.conf:/a.conf:ro"],
    }
    with place.client.stacks.up(compose_file(scratch, services={"app": app}), binds="either") as stack:
        assert stack["app"].exec("cat /built /site/page /a.conf").stdout == "hello\npage\nconf\n"


def test_a_read_only_root_leaves_only_its_mounts_to_write_to(place, scratch):
    path = compose_file(scratch, services={"app": {**IDLE, "read_only": True, "tmpfs": "/run"}})
    if place.kind == "docker":
        assert "read_only" in refusal(place.client.stacks.up, path).message
        return
    with place.client.stacks.up(path) as stack:
        assert "Read-only" in stack["app"].exec("touch /file").stderr
        assert stack["app"].exec("touch /run/file").ok


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("privileged: true", "privileged"),
        ("devices: [/dev/kvm]", "devices"),
        ("network_mode: host", "network_mode"),
        ("volumes: [/var/run/docker.sock:/docker.sock]", "/var/run/docker.sock"),
    ],
)
def test_a_key_that_cannot_be_honoured_is_refused_by_name_and_line(shared, scratch, line, named):
    path = compose_file(scratch, f"services:\n  app:\n    image: localhost:1/none\n    {line}\n")
    message = refusal(shared.client.stacks.up, path).message
    assert named in message and "line 4" in message


def test_a_stop_signals_only_main_processes_and_dependents_first(place, scratch):
    def service(name, delay):
        child = "(trap 'echo child >>/log/order' TERM; sleep 600 & wait) &"
        script = f"{child} trap 'sleep {delay}; echo {name} >>/log/order; exit' TERM; touch /set; wait"
        check = {"test": "test -e /set", "interval": "100ms", "retries": 100}
        return {**IDLE, "command": ["sh", "-c", script], "healthcheck": check, "volumes": ["log:/log"]}

    services = {"db": service("db", 0), "app": {**service("app", 0.5), "depends_on": ["db"]}}
    with place.client.stacks.up(compose_file(scratch, services=services, volumes={"log": {}})) as stack:
        stack.stop()
        stack.resume()
        assert stack["db"].exec("cat /log/order").stdout == "app\ndb\n"


def test_what_a_main_process_leaves_behind_ends_with_it(place, scratch):
    path = compose_file(scratch, services={"app": {**IDLE, "command": ["sh", "-c", "sleep 601 & touch /forked"]}})
    with place.client.stacks.up(path) as stack:
        eventually(lambda: stack["app"].exec("test -e /forked && ! pidof sleep").ok)


def test_a_copy_is_its_users_and_one_that_is_only_read_cannot_be_changed_for_another(place, scratch):
    for name in ("tests", "out"):
        (scratch / name).mkdir()
        (scratch / name / "file").write_text(name)
    user = {"user": "ada"} if place.client.backends()[0].capabilities.users else {}
    services = {
        "agent": {**IDLE, **user, "volumes": ["./tests:/tests:ro", "./out:/out", "inner:/tests/inner:ro"]},
        "grader": {**IDLE, "volumes": ["./tests:/tests:ro", "./out:/out:ro"]},
        "second": {**IDLE, **user, "volumes": ["./out:/out"]},
    }
    warnings = []
    path = compose_file(scratch, services=services, volumes={"inner": {}})
    with place.client.stacks.up(path, binds="copy", on_warning=warnings.append) as stack:
        stack["second"].exec("echo too >/out/file", check=True)
        stack["agent"].exec("echo -n changed | tee /tests/file >/out/file", check=True)
        assert stack["grader"].exec("cat /tests/file /out/file").stdout == "testschanged"
        assert "Read-only" in stack["grader"].exec("touch /out/more").stderr
    assert sum("/tests, which is not read-only" in text for text in warnings) == 2


@pytest.mark.parametrize("place", ["local"], indirect=True)
def test_a_database_can_take_over_the_folder_that_it_is_given(place, scratch):
    if not place.client.backends()[0].capabilities.users:
        pytest.skip("this host gives a sandbox only one user")
    path = compose_file(scratch, services={"db": {**IDLE, "volumes": ["./data:/data"]}})
    for rows in ("row\n", "row\nrow\n"):
        with place.client.stacks.up(path) as stack:
            stack["db"].exec("chown -R ada /data && chmod 700 /data", check=True)
            assert stack["db"].exec("echo row >>/data/table; cat /data/table", user="ada").stdout == rows
            if rows != "row\n":
                stack["db"].exec("chown -R 0:0 /data", check=True)  # so that the test's own user can remove it


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"read_only": True}, "/ is read-only"),
        ({"tmpfs": "/etc/app"}, "lost with the tmpfs"),
        ({"volumes": ["shared:/etc/app"]}, "other services would see it"),
    ],
)
def test_a_config_that_a_copy_cannot_stand_for_is_refused(shared, scratch, keys, why):
    image = {"image": "localhost:1/none"}
    app = {**image, **keys, "configs": [{"source": "one", "target": "/etc/app/conf"}]}
    services = {"app": app, "other": {**image, "volumes": ["shared:/shared"]}}
    path = compose_file(scratch, services=services, volumes={"shared": {}}, configs={"one": {"content": "text"}})
    assert why in refusal(shared.client.stacks.up, path).message
