import pytest

from sandyard import CommandError, SandyardError


def test_output_that_goes_through_a_child_is_not_lost(box):
    box.exec("tee < /dev/null", check=True)  # so that it starts at once
    assert box.exec("exec > >(tee log); echo hi").stdout == "hi\n"


@pytest.mark.parametrize(
    ("script", "ending"),
    [
        ("kill -KILL $PPID; exit 5", ("exited", 5, None)),
        ("kill -STOP $PPID; exit 6", ("exited", 6, None)),
        ("kill -KILL -1; kill -KILL 1; exit 8", ("exited", 8, None)),
    ],
)
def test_a_command_that_signals_its_subreaper_or_the_guest_still_has_its_result(box, script, ending):
    assert box.files.read("/proc/1/comm") == b"sandyard-guest\n"  # only then is `kill -1` safe to try
    result = box.exec(script, timeout=60)
    assert (result.status, result.exit_code, result.signal) == ending


def test_a_command_starts_in_a_clean_state(box):
    status = dict(
        line.split(":\t") for line in box.exec(["cat", "/proc/self/status"]).stdout.splitlines() if ":\t" in line
    )
    assert (int(status["SigBlk"], 16), int(status["SigIgn"], 16), status["Umask"]) == (0, 0, "0022")
    assert box.exec(["ls", "/proc/self/fd"]).stdout.split() == ["0", "1", "2", "3"]  # 3 is the folder that ls reads
    assert box.exec("yes | head -1; echo ${PIPESTATUS[0]}").stdout == "y\n141\n"
    assert {line.split("=")[0] for line in box.exec(["env"]).stdout.split()} == {
        "PATH",
        "LANG",
        "HOME",
        "USER",
        "LOGNAME",
    }


def test_ordinary_programs_find_what_they_expect(box):
    script = """
import getpass, multiprocessing, os, pty, socket, sqlite3, ssl, subprocess, tempfile, threading
with multiprocessing.Pool(2) as pool:
    assert pool.map(abs, [-1, -2]) == [1, 2]
with socket.create_server(("localhost", 80)), socket.create_connection((socket.gethostname(), 80)):
    pass
os.close(pty.openpty()[0])
tempfile.TemporaryFile().close()
print(getpass.getuser(), subprocess.getoutput("awk 'BEGIN { print 1 + 1 }'"))
"""
    assert box.exec(["python3", "-c", script], check=True).stdout == "root 2\n"


def test_python_finds_its_authorities_time_zones_and_terminals(box):
    script = """
import curses, datetime, os, ssl, zoneinfo
curses.setupterm("xterm-256color", 1)
paths = ssl.get_default_verify_paths()
print(bool(paths.cafile or os.listdir(paths.capath)), zoneinfo.ZoneInfo("Asia/Tokyo").tzname(datetime.datetime.now()))
"""
    assert box.exec(["python3", "-c", script], check=True).stdout == "True JST\n"


def test_pip_installs_a_package_and_its_command(box):
    script = """
import zipfile
with zipfile.ZipFile("greet-1-py3-none-any.whl", "w") as wheel:
    wheel.writestr("greet.py", "def main(): print('hello')")
    wheel.writestr("greet-1.dist-info/METADATA", "Metadata-Version: 2.1\\nName: greet\\nVersion: 1\\n")
    wheel.writestr("greet-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
    wheel.writestr("greet-1.dist-info/entry_points.txt", "[console_scripts]\\ngreet = greet:main\\n")
    wheel.writestr("greet-1.dist-info/RECORD", "")
"""
    box.exec(["python3", "-c", script], check=True)
    assert box.exec("pip install -q --no-index ./greet-*.whl && greet", check=True).stdout == "hello\n"


@pytest.mark.usefixtures("needs_users")
def test_a_command_runs_as_another_user(box):
    result = box.exec("id -un > /dev/stdout; touch ~/mine here && echo $HOME; touch /etc/theirs", user="user")
    assert (result.stdout, result.exit_code) == ("user\n/home/user\n", 1)
    assert (
        box.exec("id -u; id -g; grep CapEff /proc/self/status", user="7:8").stdout
        == "7\n8\nCapEff:\t0000000000000000\n"
    )


@pytest.mark.parametrize(
    ("contents", "mode", "code", "words"),
    [
        (None, None, 127, "no such program"),
        ("echo hi", 0o644, 126, "chmod +x"),
        ("#!/bin/sh\r\necho hi\r\n", 0o755, 126, "Windows line endings"),
    ],
)
def test_a_program_that_cannot_run_is_named_with_the_cause(box, contents, mode, code, words):
    if contents:
        box.files.write("tool", contents, mode=mode)
    result = box.exec(["./tool"])
    assert result.exit_code == code
    assert result.stderr.startswith("sandyard: ./tool: ")
    assert words in result.stderr


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"stdin": True}, "stdin cannot be True"),
        ({"timeout": "soon"}, "not a duration"),
        ({"env": {"A=B": ""}}, "cannot be the name of a variable"),
        ({"env": {"A": "\0"}}, "NUL"),
    ],
)
def test_a_malformed_command_has_no_effect_and_keeps_its_request_id(box, options, words):
    with pytest.raises(SandyardError, match=words) as raised:
        box.exec("touch ran", request_id=box.id, **options)
    assert (raised.value.effect, box.processes(), box.files.list()) == ("none", [], [])
    assert box.exec("true", request_id=box.id).ok


def test_check_raises_with_the_result(box):
    with pytest.raises(CommandError, match="exited with code 3: oops") as raised:
        box.exec("echo oops >&2; exit 3", check=True)
    assert raised.value.result.exit_code == 3


def test_arguments_of_more_than_a_mebibyte_arrive_up_to_the_limit(box):
    words = ["x" * 65_535] * 19
    assert box.exec(["printf", "%s", *words]).stdout == "".join(words)
    with pytest.raises(SandyardError, match="1,280 KiB in all"):
        box.exec(["printf", "%s", *words, words[0]])
