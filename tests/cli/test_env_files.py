import pytest

from sandyard.cli.env_files import read_env_file
from support.harness import refusal


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_as_docker_reads_it(scratch, monkeypatch, encoding):
    monkeypatch.setenv("PASSED", "on")
    text = '# a comment\r\n\r\n  GREETING=good day \r\nQUOTED="é" # kept\r\nEMPTY=\r\nPASSED\r\nNOT_SET_HERE\r\nA=b=c'
    (scratch / ".env").write_bytes(text.encode(encoding))
    expected = {"GREETING": "good day ", "QUOTED": '"é" # kept', "EMPTY": "", "PASSED": "on", "A": "b=c"}
    assert read_env_file(scratch / ".env") == expected


@pytest.mark.parametrize(
    ("data", "why"),
    [(b"A=1\nexport B=secret", "line 2"), (b"=secret", "line 1"), (b"A=\xff", "UTF-8"), (b"#" * (2 << 20), "limit")],
    ids=["export", "no key", "not text", "too large"],
)
def test_a_bad_file_is_refused_without_its_values(scratch, data, why):
    (scratch / ".env").write_bytes(data)
    message = refusal(read_env_file, scratch / ".env").message
    assert why in message and "secret" not in message


def test_later_files_and_then_env_win(shared, scratch, box):
    (scratch / "a").write_text("A=a\nB=a\nC=a\n")
    (scratch / "b").write_text("B=b\nC=b\n")
    flags = "-e", "C=flag", "--env-file", scratch / "a", "--env-file", scratch / "b", "-c", "echo $A $B $C"
    assert shared.cli("run", *flags).stdout == shared.cli("exec", box.id, *flags).stdout == "a b flag\n"
