"""Reading Compose files, against `docker-compose config`."""

import json
from textwrap import dedent

import pytest

from support.compose_oracle import differences, ours, program, theirs

pytestmark = pytest.mark.engines

VARIABLES = {"HOME": "/home/someone", "SET": "value", "EMPTY": "", "N": "3", "YES": "true"}


@pytest.fixture(scope="module")
def compose():
    return program()


@pytest.fixture
def both(compose, tmp_path, monkeypatch):
    """Writes files, and returns Sandyard's reading of them and Compose's."""

    def read(files, sources=(), variables=None, start=".", **options):
        for name, text in files.items():
            (path := tmp_path / "My.App" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(dedent(text))
        monkeypatch.chdir(tmp_path / "My.App" / start)
        variables = VARIABLES | (variables or {})
        return ours(sources, variables, **options), theirs(compose, sources, variables, **options)

    return read


def agree(mine, other):
    assert isinstance(other, dict), other
    assert list(differences(mine, other)) == []


SCALARS = """
no On y 010 089 0o17 0x1F 0b11 1_000 22:22 +1 -0 1.10 1. .5 1e3 1e21 100000000.0 1234567.5 0.00001 True FALSE Null ~
18446744073709551615 99999999999999999999 2024-02-01 2024-02-01T10:00:00Z 2024-13-01 1.2.3 _1
$SET ${SET} $SET.x $$SET $$$SET $ $1 a$ $UNSET ${UNSET:-{a}} ${UNSET:-${EMPTY:-$N}}x ${UNSET:-a{b} ${SET:?no}
${EMPTY?no} ${UNSET:-a}${UNSET-b} ${UNSET:-$$} ${COMPOSE_PROJECT_NAME} ${UNSET:-a-b:?c}
"""


def test_scalars_and_variables(both):
    scalars = SCALARS.split()
    scalars += [f"${{{name}{form}word}}" for name in ("SET", "EMPTY", "UNSET") for form in (":-", "-", ":+", "+")]
    scalars += ["!!str 010", "!!float 1.50", "!other 1", "'010'", "|\n        two\n        lines"]
    lines = "".join(f"      v{number}: {each}\n" for number, each in enumerate(scalars))
    agree(*both({"compose.yaml": f"services:\n  a:\n    image: i\n    environment:\n      SET:\n      $N: k\n{lines}"}))


def test_commands(both):
    commands = [
        *("", " ", "a  b\tc\n", "sh -c 'a && b'", 'a "b \\" \\n \\a" \'\\n\' "" \'\'x', "a\\ b \\t c\\\nd", "a # b"),
        *("a && b", "a; b", "a|b", "a > b", "a 2>b", "a <b", "a `b c` d", "a $$(b c)d", 'a "$$(b) (c)"', "$$a $$"),
    ]
    commands += ["2b>c", "a `b\\n\\`` c", "a $$(b\\n\\)) c"]
    services = {f"s{number}": {"image": "i", "command": each} for number, each in enumerate(commands)}
    agree(*both({"compose.yaml": json.dumps({"services": services})}))


def test_short_and_long_forms(both):
    text = """
        version: "3.8"
        name: ${SET}.Stack
        x-notes: {ratio: 1.0, text: $SET}
        services:
          app:
            build: {args: [A=1, SET, UNSET], secrets: [token], ssh: [default], additional_contexts: [x=../x, y=a://b]}
            entrypoint: []
            ports: [80, 22:22, 8-11:8-11, 90-91:90, "[::1]:1:2/UDP", 127.0.0.1::5, "::1:6:7", 0:9, 80, 3000-3001,
                    {target: $N, published: 4, name: n}]
            expose: [80, "81/udp"]
            volumes: [/a, /anonymous, "data:/data/:ro,nocopy", ".:/src:z,cached", ~/x:/home, ../up:/up:rshared,
                      ./first:/twice, ./second:/twice, 'C:\\data:/windows',
                      {type: bind, source: x, target: /x, read_only: $YES, bind: {create_host_path: false}},
                      {type: tmpfs, target: /t, tmpfs: {size: 1k, mode: 0755}},
                      {type: volume, source: bound, target: /b, volume: {subpath: s}}, old:/old]
            secrets: [token, {source: key, target: k, mode: 0440, uid: "1"}]
            configs: [inline, {source: file, target: /f, mode: "644"}, variable]
            depends_on: {db: {condition: service_healthy, restart: $YES}}
            networks: {front: {aliases: [web], ipv4_address: 10.1.0.2}, default: , outside: {}}
            extra_hosts: ["b:10.0.0.1", "a=[::1]", "c:::2", "d=10.0.0.2,10.0.0.3"]
            ulimits: {nproc: $N, nofile: {soft: 0, hard: 2}, core: 0}
            healthcheck: {test: "true || x", interval: 90s, timeout: 1500us, start_period: 1d1.5s, retries: $N}
            labels: [a, b=c=d]
            sysctls: {net.core.somaxconn: 1024}
            tmpfs: /run
            dns: 10.0.0.53
            cpus: "0.10"
            mem_limit: 1.5GB
            memswap_limit: -1
            shm_size: 64 MiB
            init: false
            tty: "yes"
            read_only: no
            restart: no
            stop_grace_period: 0s
            pull_policy: if_not_present
            group_add: [1, staff]
            post_start: [{command: a b, environment: [A=b]}]
          db:
            image: i
            build: {context: "https://example.invalid/r.git#main", dockerfile_inline: FROM i}
            extra_hosts: {a: 10.0.0.1, b: ["::1", 10.0.0.2]}
            healthcheck: {disable: true}
            devices: [/dev/a, "/dev/b:/dev/c:r"]
            gpus: all
            logging: {driver: local, options: {max-file: 3}}
            deploy:
              replicas: 0
              restart_policy: {condition: on-failure, delay: 61m, max_attempts: 3}
              resources: {limits: {cpus: 2, memory: 1g, pids: 9}, reservations: {devices: [{capabilities: [gpu]}]}}
          helper: {image: i, network_mode: "service:app", links: ["db:alias"], volumes_from: ["other:ro"]}
          other: {build: ./other, network_mode: none, pid: "service:db"}
        networks:
          front: {internal: $YES, enable_ipv6: false, ipam: {config: [{subnet: 10.1.0.0/24}]}, x-a: 1}
          outside: {external: true}
          unused:
        volumes:
          data:
          old: {external: {name: older}}
          bound: {driver: local, driver_opts: {o: bind, device: ./d, type: none}, labels: {a: 1}}
        secrets: {token: {environment: SET}, key: {file: ./key, name: named}, unused: {external: true}}
        configs: {inline: {content: "$SET $$"}, file: {file: ~/f}, variable: {environment: SET}}
    """
    agree(*both({"compose.yaml": text}))


def test_env_files(both):
    dotenv = r"""
        # a comment
        export A=1
        B = spaced out  # a comment
        C=a#b
        D="x\ty \"q\" \\ \$SET \0101 \z $A" # a comment
        E='$A \n it\'s'
        F="two
        lines" G=after
        H: colon
        I=${A}-${SET}-${UNSET:-d}-${OWN}
        J= # no comment
        K=
        SET=the file's
        L=$SET
        N
        UNSET
        a.b-c[0]=é
    """
    text = """
        services:
          a:
            image: i:$A-$SET
            env_file: [.env, {path: later.env}, {path: missing, required: false}, {path: raw.env, format: raw}]
            environment: [OWN=own, B=stated, C]
            label_file: labels
            labels: {b: stated}
    """
    files = {"later.env": "K=$A$H\n", "raw.env": '# c\n R="$A" # kept \nYES\nUNSET\n', "labels": "a=1\nb=2\n"}
    agree(*both({"compose.yaml": text, ".env": dotenv} | files))
    agree(*both({"one.env": "A=one\nZ=z\n", "two.env": "A=two$Z\n"}, env_files=["one.env", "two.env"]))


def test_overrides_anchors_and_documents(both):
    base = """
        x-one: &one {image: one, user: one, labels: &labels {a: one}}
        x-two: &two {image: two, hostname: two, cap_drop: [ALL]}
        x-merged: {list: [1], map: {a: 1}}
        services:
          a:
            <<: [*one, *two]
            user: own
            build: ./a
            command: a b
            entrypoint: [e]
            environment: [A=1, B=2, C=3]
            ports: [80:80, 81:81]
            volumes: [./a:/x, ./b:/y]
            cap_add: [CHOWN]
            security_opt: [label=a]
            dns: 10.0.0.1
            extra_hosts: [a=10.0.0.1]
            healthcheck: {test: [CMD, a], interval: 1s}
            ulimits: {nofile: {soft: 1, hard: 2}}
            logging: {driver: a, options: {a: b}}
            depends_on: {b: {condition: service_healthy, required: false}, c: {condition: service_healthy}}
            networks: {n: {aliases: [x]}}
          b: {<<: *one, ports: [1:1], expose: [1], environment: {A: b, B: c}, tmpfs: /a}
          c: {image: c, labels: *labels}
          gone: {image: i}
        networks: {n: {labels: [a=b]}}
        ---
        services: {c: {image: later}}
    """
    override = """
        x-merged: {list: [2], map: {b: 2}}
        services:
          a:
            build: {target: t}
            command: [c]
            entrypoint:
            hostname:
            environment: {B: 9, C: , D: 4}
            ports: [81:81, 82:80]
            volumes: [./c:/x]
            cap_add: [KILL, CHOWN]
            security_opt: [label=b, label=a]
            dns: [10.0.0.2]
            extra_hosts: {a: 10.0.0.2}
            healthcheck: {test: b}
            ulimits: {nofile: 5}
            logging: {driver: b}
            depends_on: {b: {condition: service_started}}
            networks: [n, default]
          b: {ports: !override [2:2], expose: !reset [], environment: {A: !reset null}, tmpfs: /b}
          gone: !reset
        networks: {n: {labels: {c: d}}}
    """
    agree(*both({"docker-compose.yml": base, "compose.override.yaml": override}))


def test_extends_and_include(both):
    files = {
        "compose.yaml": """
            include:
              - db/compose.yaml
              - {path: [cache/a.yaml, cache/b.yaml], project_directory: db, env_file: cache/vars}
            services:
              a: {extends: b, environment: {B: a}, ports: !override [2:2]}
              b: {extends: {file: lib/base.yaml, service: web}, volumes: [./own:/own], depends_on: [db]}
              db: {hostname: changed}
              copy: {extends: {service: cache}}
        """,
        "lib/base.yaml": """
            services:
              web: {extends: {file: deep/root.yaml, service: root}, environment: [A=1, B=2], ports: [1:1]}
        """,
        "lib/deep/root.yaml": "services: {root: {build: ., env_file: vars, volumes: [./r:/r]}}",
        "lib/deep/vars": "DEEP=1\n",
        "db/compose.yaml": """
            name: ignored
            include: [inner/compose.yaml]
            services: {db: {build: {target: t}, image: "db:$TAG-$SET", environment: [TAG], volumes: [data:/d, .:/s]}}
            volumes: {data: }
        """,
        "db/.env": "TAG=db\nSET=db\n",
        "db/inner/compose.yaml": "services: {inner: {image: 'i:$TAG', build: .}}",
        "cache/a.yaml": "services: {cache: {image: 'c:$TAG', volumes: [./c:/c]}}",
        "cache/b.yaml": "services: {cache: {user: u}}",
        "cache/vars": "TAG=cache\n",
    }
    agree(*both(files))


def test_profiles_and_selected_services(both):
    text = """
        services:
          web:
            image: i
            depends_on: {db: {condition: service_started}, x: {condition: service_started, required: false}}
          db: {image: i, volumes: [data:/data]}
          x: {image: i, profiles: [extra], networks: [n]}
          tool: {image: i, profiles: [tools], depends_on: [peer]}
          peer: {image: i, profiles: [tools, extra]}
        volumes: {data: }
        networks: {n: }
    """
    for options in ({}, {"profiles": ["*"]}, {"services": ["web"]}, {"services": ["tool"]}):
        agree(*both({"compose.yaml": text}, **options))
    agree(*both({}, variables={"COMPOSE_PROFILES": "extra, none"}))
    agree(*both({}, variables={"COMPOSE_PROFILES": "extra"}, profiles=["tools"]))


def test_the_files_the_folder_and_the_name(both):
    text = "services: {a: {build: ., image: 'i:$A-$B'}}"
    files = {"compose.yml": text, ".env": "A=top\nB=top\n", "sub/.env": "A=sub\n", "other/x.yaml": text}
    agree(*both(files, start="sub"))
    agree(*both({}, ["other/x.yaml"]))
    agree(*both({}, ["other/x.yaml"], folder="sub", name="given"))
    agree(*both({}, folder="sub"))
    agree(*both({".env": "COMPOSE_FILE=other/x.yaml:compose.yml\nCOMPOSE_PROJECT_NAME=set\n", "other/.env": "B=o\n"}))


REFUSED = [
    *("imag: i", "user: 1000", "command: [a, 1]", "command: a (b)", 'command: a "b', "environment: ", "ports: 80"),
    *("ports: [70000]", "ports: [0]", "ports: [1-2:1-3]", "ports: ['host:1:2']", "ports: [1/x]", "volumes: ['/a::/b']"),
    *("volumes: [data:/d]", "volumes: [{target: /a}]", "networks: [n]", "secrets: [s]", "configs: [c]", "links: [b]"),
    *("depends_on: [a]", "depends_on: {a: {}}", "extends: a", "extends: b", "env_file: missing", "cpus: $EMPTY"),
    *("tty: 1", "mem_limit: 1Gi", "healthcheck: {interval: 10}", "healthcheck: {test: [a]}", "hostname: '${A'"),
    *("hostname: '${UNSET:?}'", "hostname: '${SET/a/b}'", "labels: {1: a}", "image: j", "ulimits: {a: {soft: 1}}"),
    *("network_mode: none, networks: [default]", "cpus: 1, deploy: {resources: {limits: {cpus: 2}}}"),
    *("tmpfs: /t, volumes: [/t]", "extra_hosts: [a]", "environment: ['A =b']"),
]


def test_what_compose_refuses_is_refused(both):
    for keys in REFUSED:
        mine, other = both({"compose.yaml": f"services: {{a: {{image: i, {keys}}}}}"})
        assert isinstance(other, str), keys
        assert str(mine).startswith("compose.yaml, line 1: "), keys
