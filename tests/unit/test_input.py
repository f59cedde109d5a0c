import inspect
from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard import Client, SandyardError
from sandyard.cli.creating import request_options
from sandyard.model.request import RequestOptions, SandboxRequest
from sandyard.model.units import format_duration, parse_duration, parse_size
from sandyard.model.validation import parse
from sandyard.server.control import config


@pytest.mark.parametrize(
    ("value", "seconds"),
    [(90, 90), ("90", 90), ("90s", 90), ("1h30m", 5400), (" 2 Min ", 120), ("250ms", 0.25), (timedelta(hours=1), 3600)],
)
def test_durations(value, seconds):
    assert parse_duration(value) == seconds


@pytest.mark.parametrize("value", ["512M", "512Mi", "512 MB", "512mib", "0.5G", 512 << 20, str(512 << 20)])
def test_sizes_are_powers_of_1024(value):
    assert parse_size(value) == 512 << 20


@pytest.mark.parametrize(
    "value", ["", "-1", "1,5", "1x", "1e3", "inf", "\u0661", True, None, float("nan"), -1, 10**400]
)
@pytest.mark.parametrize("read", [parse_duration, parse_size])
def test_what_is_neither_is_refused(read, value):
    with pytest.raises(ValueError, match=r"is not a|longer than"):
        read(value)


@given(st.integers(0, 300 * 86400))
def test_a_shown_duration_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == seconds


anything = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(exclude_categories=[])),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
)


@given(st.dictionaries(st.sampled_from([*SandboxRequest.model_fields, "other"]), anything, max_size=3))
def test_any_request_is_either_stored_faithfully_or_refused_in_one_line(data):
    try:
        request = parse(SandboxRequest, data)
    except SandyardError as error:
        assert (error.code, "\n" in error.message) == ("INVALID_ARGUMENT", False)
    else:
        assert SandboxRequest.model_validate(request.model_dump(mode="json")) == request


def test_the_sdk_and_the_command_line_offer_every_field_of_a_request():
    flags = {
        name + "s" * (name in ("label", "secret", "dataset", "volume", "mount", "need"))
        for name in inspect.signature(request_options).parameters
        if name != "env_file"  # which fills `env`
    }
    fields = {*SandboxRequest.model_fields, "dataset_token_env", "confirm_inherit_auth"}  # these travel beside it
    assert set(RequestOptions.__annotations__) - {"timeout_seconds"} == fields == flags


CONFIG = '# café\n[server]\nidle_exit = "2 min"\n\n[backends.mine]\ndriver = "local"\ndefault_memory = "512 MB"\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c").write_bytes(CONFIG.replace("\n", newline).encode(encoding))
    loaded = config.load(tmp_path / "c", required=True)
    assert (loaded.server.idle_exit, loaded.backends[0].options) == (120, {"default_memory": 512 << 20})


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("idle_exit", "idle-exit", "line 3: server: unknown key 'idle-exit'; did you mean 'idle_exit'"),
        ('"local"', '"locl"', "line 6: there is no driver 'locl'; did you mean 'local'"),
        ("512 MB", "lots", "line 7: backends.mine.default_memory: 'lots' is not a size"),
        ('"2 min"', "2 min", "line 3: .* in 'idle_exit = 2 min'; write"),
        (' "2 min"', '\xa0"2 min"', r"line 3: invalid value in 'idle_exit =\\xa0"),
        ("driver", "drvier", "line 5: backends.mine.driver: this is required"),
        ("[server]", "x = " + "[" * 5000, "nested|limit"),
        ("# café", "#" * (1 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_config_is_refused_with_its_line(tmp_path, old, new, words):
    (tmp_path / "c").write_text(CONFIG.replace(old, new))
    with pytest.raises(SandyardError, match=words):
        config.load(tmp_path / "c", required=True)


@pytest.mark.parametrize("timeout", [0, -1, None, "soon", float("nan")])
def test_a_clients_timeout_must_be_a_duration(timeout):
    with pytest.raises(SandyardError, match="timeout: "):
        Client(timeout=timeout)
