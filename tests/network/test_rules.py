"""The rules alone. Nothing is sent anywhere."""

import asyncio
from ipaddress import IPv4Address, ip_address, ip_network
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandyard.model.network import Network, NetworkSetting, parse_target
from sandyard.model.plane import ProcessState
from sandyard.model.process import Chunk, ProcessStatus
from sandyard.model.request import SandboxRequest
from sandyard.model.secrets import Mask
from sandyard.model.validation import parse
from sandyard.server.gateway.rules import Rules, is_public, target_of
from sandyard.server.gateway.settings import NetworkSettings
from sandyard.server.node.masking import masked
from support.harness import refusal


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("Example.ORG.", "example.org"),
        ("HTTPS://User:pw@Example.org/simple/?a=b", "example.org:443"),
        ("http://example.org:8080", "example.org:8080"),
        ("git+ssh://git@example.org/a.git", "example.org:22"),
        ("git@example.org:a/b.git", "example.org:22"),
        (" a.org, *.B.org:443\n", "a.org *.b.org:443"),
        ("bücher.example", "xn--bcher-kva.example"),
        ("11.1.2.3/8", "11.0.0.0/8"),
        ("11.1.2.3:22", "11.1.2.3:22"),
    ],
)
def test_an_entry_is_understood_however_it_is_typed(typed, meant):
    request = parse(SandboxRequest, {"allow": typed})
    assert (request.allow, request.network) == (meant.split(), "restricted")


@pytest.mark.parametrize(
    "typed",
    [
        "*",
        "a.*.org",
        "*a.org",
        "a..org",
        "a.org/path",
        "a.org:0",
        "a.org:x",
        "a.org:",
        "1.2.3",
        "1.2.3.4/33",
        "::1",
        "[::1]:80",
        "",
        "http://",
        "0x7f.1",
    ],
)
def test_a_malformed_entry_is_refused_with_an_example(typed):
    assert "example.org:443" in refusal(parse, SandboxRequest, {"allow": [typed]}).message


def test_allow_goes_only_with_restricted_and_a_login_is_never_quoted():
    assert "leave one of them out" in refusal(parse, NetworkSetting, {"mode": "open", "allow": "a.org"}).message
    assert "hush" not in refusal(parse, SandboxRequest, {"allow": "https://me:hush@a..org/?hush"}).message


@given(st.text("aB1.*:/-@[]é ", max_size=12))
def test_what_is_accepted_is_stored_in_a_form_that_means_the_same(text):
    try:
        target = parse_target(text)
    except ValueError:
        return
    assert parse_target(str(target)) == target


NOT_PUBLIC = """
    0.0.0.0 10.0.0.1 100.100.100.200 127.0.0.1 127.255.0.1 169.254.169.254 168.63.129.16 172.31.0.1 192.168.1.1
    198.18.0.2 224.0.0.1 255.255.255.255 :: ::1 fe80::1 fd00:ec2::254 ff02::1 ::ffff:127.0.0.1 ::127.0.0.1
    64:ff9b::10.0.0.1 2002:7f00:1:: 2001::1
"""


def test_which_addresses_are_public():
    public = ["11.0.0.1", "172.32.0.1", "2606:4700::1", "::ffff:11.0.0.1", "64:ff9b::11.0.0.1"]
    assert [each for each in [*NOT_PUBLIC.split(), *public] if is_public(ip_address(each))] == public


@given(st.ip_addresses())
def test_nothing_is_public_that_python_knows_is_not(address):
    assert address.is_global or getattr(address, "ipv4_mapped", None) or not is_public(address)


def test_what_an_entry_covers():
    rules = Rules(Network.RESTRICTED, [*map(parse_target, ["a.org:443", "*.b.org", "11.0.0.0/24"])])
    asked = [("a.org", 443), ("a.org", None), ("x.y.b.org", 1), (IPv4Address("11.0.0.9"), 80)]
    others = [
        ("a.org", 80),
        ("x.a.org", 443),
        ("b.org", 1),
        ("evilb.org", 1),
        ("b.org.evil", 1),
        (IPv4Address("11.0.1.9"), 80),
    ]
    assert [each for each in asked + others if rules.allows(target_of(*each))] == asked


def test_only_the_operators_word_leads_to_a_private_address():
    private = ip_address("10.1.1.1")
    rules = Rules(
        Network.OPEN,
        [parse_target("10.0.0.0/8")],
        {"named": private},
        [ip_network("10.2.0.0/16")],
        [parse_target("mirror:443")],
    )
    cases = [("named", 1, private), ("mirror", 443, private), ("any", 1, ip_address("::ffff:10.2.0.1"))]
    others = [("any", 1, private), ("mirror", 22, private), (private, 1, private)]
    assert [each for each in cases + others if rules.reaches(target_of(*each[:2]), each[2])] == cases


@pytest.mark.parametrize("mode", [Network.NONE, Network.RESTRICTED])
@pytest.mark.parametrize(("host", "port"), [("a.org", 443), ("a.org", None), (IPv4Address("11.0.1.9"), 80)])
def test_a_denial_can_be_described_without_its_advice(mode, host, port):
    denial = Rules(mode).not_allowed(target_of(host, port))
    assert denial.message.startswith(f"{denial.without_advice}; {denial.flag}")


TEXT = b"say hush-hush-hush and hush, then hush-hush-hush. hush-h"
SHOWN = TEXT.replace(b"hush-hush-hush", b"*" * 14).replace(b"say", b"***")


@given(st.sets(st.integers(1, len(TEXT) - 1), max_size=6), st.integers(0, len(TEXT)))
def test_output_is_masked_alike_wherever_it_is_cut_and_wherever_a_reader_begins(cuts, cursor):
    async def read_from(start):
        for begin, end in pairwise([start, *sorted(cut for cut in cuts if cut > start), len(TEXT)]):
            yield Chunk("stdout", TEXT[begin:end], end)
        yield ProcessState(ProcessStatus.EXITED, 0, None, False, len(TEXT), 0, 1)

    async def read():
        return [item async for item in masked(read_from, cursor, [b"hush-hush-hush\r\n", b"say"])][:-1]

    chunks = asyncio.run(read())
    assert b"".join(chunk.data for chunk in chunks) == SHOWN[cursor:]
    assert all(SHOWN[: chunk.cursor].endswith(chunk.data) and not chunk.skipped for chunk in chunks)


def test_the_parts_of_a_value_beside_a_pause_or_a_gap_are_starred():
    mask = Mask([b"hush-3c1f9a7e55"])
    assert (mask.feed(b"a hush-3c"), mask.release(ended=False)) == (b"a ", b"*******")
    assert (mask.feed(b"9a7e55 h", after_gap=True), mask.release(ended=False)) == (b"****** ", b"h")


def test_a_value_that_comes_in_slow_pieces_shows_no_more_than_its_first_three_bytes():
    mask, value = Mask([b"hush-3c1f9a7e55"]), b"hush-3c1f9a7e55"
    assert b"".join(mask.feed(bytes([each])) + mask.release(ended=False) for each in value) == b"hus" + b"*" * 12


@pytest.mark.parametrize(
    ("values", "pieces", "shown"),
    [
        ([b"hunter2"], [b"is hun", b"ter2."], b"is *******."),
        ([b"7\n"], [b"pin 7"], b"pin *"),
        ([b"?!"], [b"so?!"], b"so**"),
        ([b"{\n ada\n pin1\n}"], [b"{ada} pin1"], b"{***} ****"),
        ([b"abc", b"abcdefgh"], [b"abcde", b"fgh abc."], b"******** ***."),
    ],
)
def test_a_value_is_starred_however_short_it_is(values, pieces, shown):
    mask = Mask(values)
    assert b"".join(map(mask.feed, pieces)) + mask.release(ended=True) == shown


def test_a_comma_in_a_path_allows_no_other_host_and_a_login_is_not_quoted():
    typed = "https://a.org/a,b.txt, c.org,https://d.org/x,http://e.org"
    assert NetworkSetting(allow=typed).allow == ["a.org:443", "c.org", "d.org:443", "e.org:80"]
    assert "passw0rd" not in refusal(parse, NetworkSetting, {"allow": "u:passw0rd@a.org"}).message


@pytest.mark.parametrize(("member", "said"), [("a", "cannot hold each other"), ("pakage-indexes", "package-indexes")])
def test_a_group_that_would_allow_nothing_is_refused(member, said):
    assert said in refusal(parse, NetworkSettings, {"groups": {"a": ["a.org"], "b": [member]}}).message
