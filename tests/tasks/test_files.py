"""Task files as people type them, and artifacts as programs write them."""

import json
import unicodedata

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard import SandyardError
from sandyard.documents.document import Document
from sandyard.documents.syntax import parse_toml
from sandyard.documents.values import typed
from sandyard.tasks import formats, plan, read_report, task_schema
from support.harness import REPO
from support.tasks import task

YAML = """\
name: no
deliverable: Café totals
sandbox: {memory: 512 MB, env: {PORT: 8080, VERSION: 1.10}}
budget: 2 min
inputs: [données 1.csv]
stages:
  - name: 1.10
    run: [sleep, 0]
    optional: yes
  - name: second
    run: true
    timeout: 30s
artifacts:
  - path: out.json
    schema: {type: object, minProperties: 1, additionalProperties: false}
"""
TOML = """\
name = "no"
deliverable = "Café totals"
sandbox = {memory = "512 MB", env = {PORT = 8080, VERSION = 1.10}}
budget = 120
inputs = ["données 1.csv"]
[[stages]]
name = 1.10
run = ["sleep", 0]
optional = true
[[stages]]
name = "second"
run = "true"
timeout = "30s"
[[artifacts]]
path = "out.json"
schema = {type = "object", minProperties = 1, additionalProperties = false}
"""
JSON = """\
{"$schema": "task.schema.json", "name": "no", "deliverable": "Caf\\u00e9 totals", "budget": "2m",
\t"sandbox": {"memory": "512M", "env": {"PORT": 8080, "VERSION": 1.10}},
\t"inputs": [{"from": "données 1.csv"}],
\t"stages": [{"name": 1.10, "run": ["sleep", "0"], "optional": true},
\t\t{"name": "second", "run": "true", "timeout": 30}],
\t"artifacts": [{"path": "out.json",
\t\t"schema": {"type": "object", "minProperties": 1, "additionalProperties": false}}]}
"""
TEXTS = {"yaml": YAML, "toml": TOML, "json": JSON}


@pytest.fixture
def load(tmp_path):
    (tmp_path / unicodedata.normalize("NFD", "données 1.csv")).touch()

    def load(text, suffix="yaml", encoding="utf-8"):
        (path := tmp_path / f"task.{suffix}").write_bytes(text.encode(encoding))
        return plan.load(path)

    return load


@pytest.mark.parametrize("suffix", TEXTS)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\n")])
def test_a_task_reads_the_same_however_it_was_saved(load, suffix, encoding, newline):
    loaded = load(TEXTS[suffix].replace("\n", newline), suffix, encoding)
    task = loaded.task
    assert (task.name, task.stages[0].name, task.budget, task.sandbox.memory) == ("no", "1.10", 120, 512 << 20)
    assert task.sandbox.env == {"PORT": "8080", "VERSION": "1.10"}
    assert task.artifacts[0].json_schema == {"type": "object", "minProperties": 1, "additionalProperties": False}
    assert [upload.destination for upload in loaded.uploads] == ["données 1.csv"]
    assert loaded.digest == load(YAML).digest


BOMB = "a: &a [x, x, x, x, x, x, x, x, x]\n" + "".join(
    f"{b}: &{b} [{', '.join([f'*{a}'] * 9)}]\n" for a, b in zip("abcdefghij", "bcdefghijk", strict=True)
)


@pytest.mark.parametrize(
    ("suffix", "old", "new", "words"),
    [
        ("yaml", "budget: 2 min", "name: again", "line 4: the key 'name' is already on line 1; remove"),
        ("yaml", "timeout:", "timeuot:", "line 12: stages: unknown key 'timeuot'; did you mean 'timeout'"),
        ("yaml", "    run: true", "\trun: true", "line 11: .*a tab; use spaces"),
        ("yaml", "optional: yes", "optional: maybe", "line 9: stages.optional: should be true or false, not 'maybe'"),
        ("yaml", "name: no", "name: [a]", "line 1: name: should be text"),
        ("yaml", "run: true", "run: echo a: b", "line 11: .*in quotes"),
        ("yaml", "out.json", "*.json", "line 14: .*in quotes"),
        ("yaml", "    run: true\n", "", "line 10: stages.run: this is required"),
        ("yaml", "deliverable: Café totals", "deliverable:", "deliverable: this is required"),
        ("yaml", "    schema", "    #", "line 14: no artifact has an acceptance check"),
        ("yaml", "type: object", "type: thing", "line 15: schema: it is not a valid JSON Schema"),
        ("yaml", "type: object", "$ref: other.json", "line 15: .*leads outside"),
        ("yaml", "type: object", "$ref: '#/$defs/nope'", "line 15: .*leads to no schema"),
        ("yaml", "type: object", "type: object, $ref: '#/type'", "line 15: .*leads to no schema"),
        ("yaml", "type: object", "$schema: 'http://[x'", "line 15: schema: it is not a valid"),
        ("yaml", "type: object", "pattern: 'a{99999999999999999999}'", "line 15: schema: it is not a valid"),
        ("yaml", "{type: object, minProperties: 1,", "{type: object,\n      minProperties: x,", "line 16: schema"),
        ("yaml", "run: true", "run: [ -s out ]", "line 11: .*put it all in quotes"),
        ("yaml", "budget: 2 min", "---\nbudget: 2m", "line 4: a second document"),
        ("toml", '["données 1.csv"]', '[\n{from = "a"},\n# ]\n{form = "b"}]', "line 8: .*unknown key 'form'"),
        ("toml", '"true"\ntimeout = "30s"', "'''\ntimeout = 1\n'''\ntimeout = 'x'", "line 15: stages.timeout"),
        ("yaml", "30s", "115s", "line 4: .*exceed the budget of 2m; raise it to 2m7s"),
        ("yaml", "budget: 2 min", "reserve: 1h", "line 4: a reserve of 1h leaves nothing"),
        ("yaml", "memory:", "ttl:", "line 3: .*remove ttl, and set budget"),
        ("yaml", "memory:", "renew_ttl:", "line 3: .*remove renew_ttl, and set budget"),
        ("yaml", "données 1", "données 2", "line 5: inputs: there is no 'données 2.csv' .*did you mean"),
        ("yaml", "second", "1.10", "line 10: two stages are named"),
        ("yaml", "out.json", "../out.json", "line 14: .*'..'"),
        ("yaml", "name: no", "name: !!python/object:os.system x", "line 1: .*tag"),
        ("yaml", "budget: 2 min", "---", "line 4: a second document"),
        ("yaml", "name: no\n", BOMB, "limit of 100,000 values"),
        ("yaml", "name: no", "name: &a [*a]", "line 1: .*names no &anchor"),
        ("yaml", "no\n", "[" * 500_000, "line 1: .*nested more than 32"),
        ("yaml", "no\n", "x" * (1 << 20), "limit of 1 MiB"),
        ("yaml", YAML, "", "holds no task"),
        ("json", '"timeout"', '"name"', "line 5: the key 'name' is already on line 5"),
        ("json", "30}", "30,}", "line 5: .*no comma"),
        ("json", "30}", "[]}", "line 5: stages.timeout: .*not a duration"),
        ("json", '"2m"', "[" * 500_000, "nested more than 32"),
        ("toml", 'run = "true"', 'run = "true"\nrun = "false"', "line 13: .*each key once"),
        ("toml", 'name = "second"', 'nmae = "second"', "line 11: stages: unknown key 'nmae'"),
        ("toml", 'run = "true"', "run = {}", "line 12: stages.run: give a string"),
        ("toml", "budget", "a." * 100_000 + "a", "line 4: .*nested more than 32"),
        ("toml", "[[artifacts]]", f"[{'a.' * 2000}a]\n" + "b = 1\n" * 20_000, "line 14: .*joined by dots"),
        ("toml", "budget", """'.' . "\\"." .a.""" * 2000 + "a", "line 4: .*joined by dots"),
    ],
    ids=lambda value: value[:16],
)
def test_a_mistake_gets_the_file_the_line_and_the_fix(load, suffix, old, new, words):
    assert old in TEXTS[suffix]
    with pytest.raises(SandyardError, match=words) as caught:
        load(TEXTS[suffix].replace(old, new, 1), suffix)
    assert (caught.value.code, f"task.{suffix}" in caught.value.message) == ("INVALID_ARGUMENT", True)


def test_a_closing_marker_and_paths_from_a_program_are_fine(load, tmp_path):
    assert load(f"---\n{YAML}---\n").digest == load(YAML).digest
    assert plan.load(task("true", inputs=(tmp_path / "task.yaml",))).uploads[0].destination == "task.yaml"


def test_paths_that_lead_nowhere_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    for call, path in (
        (plan.load, "~nobody-here/t.yaml"),
        (read_report, "~nobody-here"),
        (read_report, tmp_path / "loop"),
    ):
        with pytest.raises(SandyardError, match="cannot read"):
            call(path)


@pytest.mark.parametrize(
    "value",
    [
        [f"10.0.{n // 250}.{n % 250}" for n in range(10_000)],
        [n + 0.5 for n in range(50_000)],
        "print(os.path.join('a.txt', \"b.txt\"), 1.5); " * 10_000,
        "." * 100_000,
        "dig " + "0." * 32 + "ip6.arpa",
    ],
    ids=["addresses", "floats", "script", "dots", "reverse name"],
)
def test_a_line_of_toml_may_have_many_dots(value):
    assert typed(parse_toml(f"a = {json.dumps(value)}")[0]) == {"a": value}


def test_every_toml_value_has_its_line():
    text = """a."b.c" = 1979-05-27 07:32:00 # [x]
        [[t]]
        [[t.u]]
        [[t]]
        [t.v]
        w = [[], [
            {x = "]", y.z = ''}]]
        [[t.u]]
    """
    line_of = parse_toml(text)[1]
    places = ("a", "b.c"), ("t", 0, "u", 0), ("t", 1, "v"), ("t", 1, "v", "w", 1, 0, "y", "z"), ("t", 1, "u", 0)
    assert [line_of(place) for place in places] == [1, 3, 5, 7, 8]


@pytest.mark.parametrize("quotes", ['"""', "'''"])
def test_a_toml_string_of_several_lines_hides_no_key_and_holds_none(quotes):
    line_of = parse_toml(f"a = [{{b = {quotes}\nc = 1\n]{quotes}}},\n  2, # ]\n  3\n]\nc = 1")[1]
    places = ("a", 0, "b"), ("a", 1), ("a", 2), ("c",), ("a", 1, "absent"), ("absent",)
    assert [line_of(place) for place in places] == [1, 4, 5, 7, 4, None]


def test_a_schema_that_takes_too_long_is_not_met(tmp_path):
    (tmp_path / "slow").write_text(json.dumps("a" * 60 + "!"))
    found = formats.problems("json", {"pattern": "^(a+)+$"}, [tmp_path / "slow"], 2)
    assert found == ["it could not be held against its schema: no time was left"]


def test_anchors_and_merges_work(load):
    text = YAML.replace("  - name: 1.10", "  - &first\n    name: 1.10").replace("    run: true", "    <<: *first")
    second = load(text).task.stages[1]
    assert (second.name, second.run, second.timeout) == ("second", ["sleep", "0"], 30)


@given(
    st.sampled_from([*TEXTS]),
    st.integers(0, 400),
    st.integers(0, 8),
    st.text("[]{}:,&*!\"'\t\n-#|a1 \\=.\x07", max_size=4),
)
def test_any_typo_is_read_or_refused_in_one_line(tmp_path_factory, suffix, at, gone, new):
    (folder := tmp_path_factory.mktemp("typo")).joinpath("données 1.csv").touch()
    (folder / f"t.{suffix}").write_text(TEXTS[suffix][:at] + new + TEXTS[suffix][at + gone :])
    try:
        plan.load(folder / f"t.{suffix}")
    except SandyardError as error:
        assert (error.code, "\n" in error.message) == ("INVALID_ARGUMENT", False)


def test_the_schema_for_editors_is_current_and_judges_as_the_runner_does():
    assert json.loads((REPO / "docs/task.schema.json").read_text()) == task_schema(), "run `sandyard task schema`"
    examples = [typed(Document.read(path, "").value) for path in REPO.glob("examples/*/task.*")]
    validator = jsonschema.Draft202012Validator(task_schema())
    assert [validator.is_valid(example) for example in examples] == [True] * 3
    for mistake in ({"budgte": 1}, {"stages": [{"name": "a"}]}, {"sandbox": {"ttl": 1}}, {"cleanup": "keep"}):
        assert not validator.is_valid(examples[0] | mistake)


ROW = {"required": ["a"]}


@pytest.mark.parametrize(
    ("kind", "data", "schema", "problem"),
    [
        ("csv", "\ufeffa;b\r\n1,5;2\r\n\r\n", ROW, None),
        ("csv", 'sep=;\n"a";"b, c, d"\n1;"x\ny"\n', ROW, None),
        ("csv", "a\tb\n1\t2\n".encode("utf-16"), ROW, None),
        ("csv", "a\n1\n", None, None),
        ("csv", "a,b\n1,2\n3\n", None, "line 3 has 1 fields"),
        ("csv", 'a,b\n1,"2', None, "not valid CSV"),
        ("csv", "", None, "empty"),
        ("csv", "b,c\n1,2\n", ROW, "line 2 does not match"),
        ("json", '\ufeff{"a": 1}', ROW, None),
        ("json", "{}", ROW, "does not match its schema"),
        ("csv", "a,b\n", ROW, "no rows"),
        ("jsonl", "\n", ROW, "no rows"),
        ("json", "1e999", {"multipleOf": 0.5}, "could not be held against"),
        ("json", "[NaN]", None, "NaN"),
        ("json", '{"a": ', None, "not valid JSON"),
        ("json", "[" * 100_000, None, "nested"),
        ("jsonl", '{"a": 1}\r\n\n{"a": 2}', ROW, None),
        ("jsonl", '{"a": 1}\n{"a"', None, "line 2 is not valid"),
        ("text", b"caf\xe9", None, "not text"),
        ("text", "a\0", None, "NUL"),
        ("bytes", b"\0\xff", None, None),
    ],
    ids=lambda value: repr(value)[:16],
)
def test_formats(tmp_path, kind, data, schema, problem):
    (tmp_path / "f").write_bytes(data if isinstance(data, bytes) else data.encode())
    found = formats.checker(kind, schema)(tmp_path / "f")
    assert problem in found if problem else found is None
