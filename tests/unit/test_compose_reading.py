"""Reading Compose files: where each value came from, the errors, the limits, and whatever else a file may hold."""

import json
from contextlib import suppress
from textwrap import dedent

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.compose.project import Text
from sandyard.compose.reading import read_project
from sandyard.compose.schema import DOCUMENT
from sandyard.compose.shapes import Items, Names, Record
from sandyard.compose.units import bytes_of, duration_text, seconds_of
from sandyard.model.errors import SandyardError
from support.harness import refusal


@pytest.fixture
def read(tmp_path):
    def write_and_read(text, others=None, *sources, **options):
        for name, content in {"compose.yaml": text, **(others or {})}.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip().encode())
        return read_project([tmp_path, *sources], **{"variables": {}} | options)

    return write_and_read


def service(keys):
    return f"services:\n  a:\n    image: i\n    {keys}\n"


def test_where_follows_anchors_overrides_extends_includes_and_env_files(read):
    text = """
        include: [db/compose.yaml]
        x-shared: &shared
          privileged: true
        services:
          web:
            <<: *shared
            extends: {file: base.yaml, service: base}
            ports:
              - 80-81:80-81
            env_file: vars
            links: [db]
            user: first
    """
    others = {
        "base.yaml": "services:\n  base:\n    image: i\n    ports:\n      - 1\n",
        "db/compose.yaml": "services:\n  db:\n    image: i\n",
        "vars": "# a comment\nA='two\nlines'\nB=1\n",
    }
    project = read(text, others, Text("the override", "services:\n  web:\n    user: second"))
    expected = {
        ("web",): "compose.yaml, line 5",
        ("web", "privileged"): "compose.yaml, line 3",
        ("web", "image"): "base.yaml, line 3",
        ("web", "ports", 0): "base.yaml, line 5",
        ("web", "ports", 2, "target"): "compose.yaml, line 9",
        ("web", "environment", "B"): "vars, line 4",
        ("web", "depends_on", "db"): "compose.yaml, line 11",
        ("web", "user"): "the override, line 3",
        ("web", "missing", 7): "compose.yaml, line 5",
        ("db", "image", "below"): "db/compose.yaml, line 3",
    }
    assert {keys: project.where("services", *keys) for keys in expected} == expected


def test_extensions_and_dollar_signs_are_kept(read):
    config = read(service("x-default: true\n    command: echo $$A\n    x-local: false") + "x-top: [1]").config
    assert config["x-top"] == [1]
    assert [config["services"]["a"][key] for key in ("x-default", "x-local", "command")] == [
        True,
        False,
        ["echo", "$A"],
    ]


def test_the_callers_variables_come_before_the_files_and_are_not_printed(read):
    project = read(service("user: $A$B"), {".env": "A=file\nB=hidden"}, variables={"A": "caller"}, name="n")
    assert project.variables == {"A": "caller", "B": "hidden", "COMPOSE_PROJECT_NAME": "n"}
    assert "hidden" not in repr(project)


def test_what_compose_drops_gets_a_warning_with_its_line(read):
    warnings = read(service("user: $WHO$WHO\n    command: a && b\n    volumes: ['.:/a:r0']")).warnings
    starts = "4: services.a.user: the variable WHO", "5: services.a.command: no shell", "6: services.a.volumes[0]: the"
    for warning, start in zip(warnings, starts, strict=True):
        assert warning.startswith(f"compose.yaml, line {start}")


def test_a_no_break_space_in_a_command_gets_a_warning(read):
    assert "no-break space" in read(service("command: a\xa0b")).warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_are_read_as_windows_saves_them(read, encoding):
    text, dotenv = (each.replace("\n", "\r\n").encode(encoding) for each in (service("user: $A"), "A=é\nB=b\n"))
    assert read(text, {".env": dotenv}).config["services"]["a"]["user"] == "é"


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        (service("enviroment: {}"), 4, "did you mean 'environment'?"),
        (service("user: u") + "network: {}", 5, "did you mean 'networks'?"),
        (service("user: u") + "networks:\n  n:\n    internl: true", 7, "did you mean 'internal'?"),
        (service("user: 1000"), 4, "services.a.user: it must be text, but it is 1000; put it in quotes"),
        (service("ports:\n      - 80\n      - http"), 6, "'http' is not a port"),
        (service("environment:\n      - A: b"), 5, "write NAME=value in a list"),
        (service("environment:"), 4, "it is empty"),
        (service("image: j"), 4, "already on line 3"),
        (service("user: ${WHO:?say who}"), 4, "the variable WHO needs a value: say who"),
        (service("volumes:\n      - data:/d"), 5, "the volume 'data' is not defined"),
        (service("depends_on: [b]\n  b: {image: i, profiles: [p]}"), 4, "turn on its profile 'p'"),
        (service("depends_on: [b]\n  b: {image: i, links: [a]}"), 4, "a -> b -> a"),
        (service("extends: {file: compose.yaml, service: a}"), 4, "in a cycle"),
        (service("env_file: missing.env"), 4, "missing.env cannot be read: no such file"),
        (service("user: &a [*a]"), 4, "names no &anchor"),
        ("services:\n  a:\n\timage: i", 3, "indented with a tab"),
        ("services:\n  a:\n    user: u", 2, "no `image` and no `build`"),
        ("include:\n  - compose.yaml", 2, "includes itself"),
        ("include:\n  - oci://example.invalid/stack", 2, "fetches no remote"),
        ("- a", 1, "is a mapping"),
    ],
)
def test_an_error_names_the_line_and_the_cause(read, text, line, words):
    error = refusal(read, text)
    assert error.message.startswith(f"compose.yaml, line {line}: ") and words in error.message
    assert error.details == {"file": "compose.yaml", "line": line}


@pytest.mark.parametrize("entry", ['B="hunter2', "hunter2 !", "B=hunter2${"])
def test_an_error_in_an_env_file_does_not_show_the_value(read, entry):
    message = refusal(read, service("user: u"), {".env": f"A=1\n{entry}\n"}).message
    assert message.startswith(".env, line 2: ") and "hunter2" not in message


def test_a_missing_file_service_or_name_is_explained(read, tmp_path):
    assert "there is no Compose file in" in refusal(read_project, [tmp_path]).message
    assert "it is empty" in refusal(read, "# nothing").message
    assert "did you mean 'a'?" in refusal(read, service("user: u"), services=["aa"]).message
    assert "not a valid name" in refusal(read, service("user: u"), name="My App").message


def doubling(first, later):
    return "\n".join([first, *(later.format(this=number + 1, last=number) for number in range(25))])


LIMITS = {
    "size": ("#" * 2**20 + "\n", {}, "1 MiB"),
    "endless file": (service("env_file: /dev/zero"), {}, "1 MiB"),
    "aliases": (doubling("x-0: &a0 [1]", "x-{this}: &a{this} [*a{last}, *a{last}]"), {}, "100,000 values"),
    "variables": (service("user: u"), {".env": doubling("A0=a", "A{this}=$A{last}$A{last}")}, "8,388,608 characters"),
    "depth": ("x-a: " + "[" * 5000, {}, "32 deep"),
    "depth by aliases": (doubling("x-0: &a0 [1]", "x-{this}: &a{this} [[*a{last}]]"), {}, "32 deep"),
    "nested variables": ("x-a: " + "${A:-" * 2000 + "}" * 2000, {}, "32 deep"),
    "ports": (service("ports: [1-4097]"), {}, "4,096 ports"),
    "includes": (f"include: [{'b.yaml, ' * 300}]", {"b.yaml": service("user: u")}, "256 files"),
    "nested includes": ("include: [0.y]", {f"{n}.y": f"include: [{n + 1}.y]" for n in range(40)}, "32 deep"),
    "extends": ("services:\n" + "".join(f"  s{n}: {{extends: s{n + 1}}}\n" for n in range(40)), {}, "32 deep"),
    "copies": (
        service(f"user: {'u' * 500_000}") + "".join(f"  s{n}: {{extends: a}}\n" for n in range(20)),
        {},
        "8,388,608 characters",
    ),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_project_over_a_limit_is_refused(read, name):
    text, others, words = LIMITS[name]
    assert words in refusal(read, text, others).message


def test_durations_and_sizes():
    assert [seconds_of(text) for text in ("0", "1m30s", "1.5h", "250ms", "1d")] == [0, 90, 5400, 0.25, 86400]
    assert [bytes_of(value) for value in (5, "5", "-1", "2k", "1.5GB", "1 MiB")] == [5, 5, -1, 2048, 3 << 29, 1 << 20]
    for parse, value in (seconds_of, "10"), (seconds_of, "9999999h"), (bytes_of, "1Gi"), (bytes_of, True):
        with pytest.raises(ValueError, match="is not a"):
            parse(value)


@given(st.integers(-(2**62), 2**62))
def test_a_printed_duration_reads_back(nanoseconds):
    assert seconds_of(duration_text(f"{nanoseconds}ns")) == nanoseconds / 10**9


def texts(*pieces):
    return st.lists(st.sampled_from(pieces) | st.characters(), max_size=12).map("".join)


WORDS = texts(*"ab019:-/=.,~ '\"\\()[]`>\0", "$", "${A", ":-", "}", "service:", "bind", "1s", "tcp", "CMD")
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["a", "b", "bind", "1", ""]) | WORDS
JUNK = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2), max_leaves=3
)


def near(draw, shape):
    """Draw a value that mostly has the shape, so that it gets past the first check."""
    if not isinstance(shape, Record | Names | Items) or draw(st.integers(0, 7)) == 7:
        return draw(JUNK)
    if isinstance(shape, Items):
        return [near(draw, shape.item) for _ in range(draw(st.integers(0, 2)))]
    fields = shape.fields if isinstance(shape, Record) else dict.fromkeys("ab", shape.item)
    return {key: near(draw, fields[key]) for key in draw(st.lists(st.sampled_from(sorted(fields)), max_size=2))}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzzed")


def read_or_refuse(folder, *documents):
    with suppress(SandyardError):
        sources = [Text("fuzzed", text) for text in (service("user: u"), *documents)]
        json.dumps(read_project(sources, folder=folder, variables={"HOME": str(folder)}).config)


@given(st.data())
def test_any_values_give_a_project_or_an_error(folder, data):
    section = data.draw(st.sampled_from(["services"] * 8 + sorted(DOCUMENT.fields)))
    values = [near(data.draw, DOCUMENT.fields[section]) for _ in range(2)]
    read_or_refuse(folder, *(json.dumps({section: value}) for value in values))


@given(st.sampled_from(["command", "ports", "volumes", "extra_hosts", "devices", "environment"]), WORDS)
def test_any_short_form_gives_a_project_or_an_error(folder, key, text):
    read_or_refuse(folder, service(f"{key}: {json.dumps(text if key == 'command' else [text])}"))


@given(texts(*"[]{},'\"\n\t|#?", ": ", "- ", "  ", "x-a: ", "&a ", "*a ", "<<: ", "!reset ", "!!int ", "---\n", "0x"))
def test_any_yaml_gives_a_project_or_an_error(folder, text):
    read_or_refuse(folder, text)
    read_or_refuse(folder, f"x-b: {text}")


@given(texts(*"A=:'\"\\\n #}", "export ", "${A", "$", ":?", "\\0"), st.sampled_from(["", ", format: raw"]))
def test_any_env_file_gives_a_project_or_an_error(folder, text, form):
    (folder / "vars").write_bytes(text.encode(errors="surrogatepass"))
    read_or_refuse(folder, service(f"env_file: [{{path: vars{form}}}]"))


def test_a_path_below_a_relative_home_is_checked_as_the_file_that_it_names(tmp_path):
    document = {"services": {"a": {"image": "a", "configs": ["c"]}}, "configs": {"c": {"file": "~/note"}}}
    checked = []
    project = read_project(
        [Text("compose.yaml", json.dumps(document))],
        folder=tmp_path,
        name="a",
        variables={"HOME": "."},
        check_path=lambda path: checked.append(path) or path,
    )
    assert project.config["configs"]["c"]["file"] == str(tmp_path / "note")
    assert tmp_path / "note" in checked
