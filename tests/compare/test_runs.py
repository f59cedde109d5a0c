"""Whole runs, from the command line."""

import json
import re
import signal
import statistics
import subprocess
from decimal import Decimal
from functools import partial
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest

from sandyard.compare import Comparison, page_of
from sandyard.compare.bench import LABEL
from sandyard.compare.records import CHECKS, METRICS, WORKLOADS
from sandyard.testing.target import eventually
from support.harness import SANDYARD, Served

pytestmark = pytest.mark.heavy

LOCAL = '[backends.local]\ndriver = "local"\nmax_sandboxes = 2\n'
HOST = '[backends.here]\ndriver = "host"\n'
NAMED = '[network]\nhosts = { "compare.internal" = "127.0.0.1" }\n'
PRICE = {"per_hour": "3600", "unit": "USD"}


def statuses(result):
    """A cancel can lose its race with a quick start, and is then not tested. test_checks.py holds a start back."""
    found = {key: each["status"] for key, each in (result["workloads"] | result["checks"]).items()}
    assert found.pop("cancel_provisioning") != "failed"
    return found


def all_passed_but(*untested):
    keys = (key for key in (*WORKLOADS, *CHECKS) if key != "cancel_provisioning")
    return {key: "not_tested" if key in untested else "passed" for key in keys}


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


@pytest.mark.matrix
def test_local_and_host_on_a_shared_server_that_others_use(own, scratch):
    (down := own.faulty("off")).set_healthy(False)
    own.configure(LOCAL.replace("2", "3") + HOST + down.table + NAMED + '[policy]\nmin_isolation = "none"\n')
    with Served(own) as served:
        client = served.client(role="admin")
        bystander = client.create(backend="local", labels={LABEL: "another run"})
        flags = "--rounds", 2, "--burst", 4, "--listen-name", "compare.internal", "--out", scratch / "out"
        done = own.cli("backends", "compare", *flags, env=served.env(client))
        assert [info.id for info in client.list(include_ended=True) if info.cleanup != "confirmed"] == [bystander.id]
        assert (bystander.exec("echo here").stdout, client.images.list()) == ("here\n", [])
        order = [(info.labels.get(f"{LABEL}.round"), info.backend) for info in client.list(include_ended=True)][::-1]
    assert (done.returncode, done.stderr.splitlines()[-1]) == (3, "sandyard: off was skipped"), done.stdout
    data = json.loads((scratch / "out/comparison.json").read_text())
    local, host, off = data["backends"]

    assert statuses(local) == all_passed_but("image_policy")
    assert statuses(host) == all_passed_but(*CHECKS.keys() - {"killed_client"})
    assert "no concurrency limit" in host["checks"]["limit"]["detail"]
    assert (off["reason"], off["failed_starts"], off["leftovers"]) == ("it is down: it is off", None, None)
    for result in (local, host):
        assert (result["failed_starts"], result["leftovers"], result["cost"]) == (0, [], None)
        assert result["clean_cleanups"] == result["cleanups"] == len(result["sandboxes"])
        assert [result["metrics"][key]["n"] for key in ("tests", "build", "expiry", "ready")] == [2, 2, 2, 8]
        assert all(each["median"] == statistics.median(each["samples"]) for each in result["metrics"].values())
        assert result["sandboxes"][0]["sandbox_id"] in json.dumps(result["sandboxes"][0]["handle"])
    # Of the three places, the bystander has one and one is left free for other tenants.
    assert (local["metrics"]["queue"]["n"], "queue" in host["metrics"]) == (6, False)
    assert [backend for number, backend in order if number == "1"][:4] == ["here", "local", "here", "local"]
    assert [backend for number, backend in order if number == "2"][:4] == ["local", "here", "local", "here"]

    assert re.search(r"^queue time in the burst +\S+ m?s \(\S+, n=6\) +no limit +-$", done.stdout, re.M)
    assert re.search(r"^cost +not billed +not billed +-$", done.stdout, re.M)
    page = Page((scratch / "out/comparison.html").read_text())
    for words in ("ran different bases", "off was skipped: it is down: it is off"):
        assert words in done.stdout and words in page.text
    assert page.tags.count("svg") == len(METRICS)
    assert page.tags.count("circle") == sum(
        each["n"] for result in (local, host) for each in result["metrics"].values()
    )


@pytest.fixture
def fleet(yard, faulty):
    made = SimpleNamespace(
        liar=faulty("liar", price=PRICE), leaky=faulty("leaky", billable=True), broken=faulty("broken")
    )
    yard.fleet(*vars(made).values())
    return made


@pytest.mark.matrix
def test_billable_backends_need_yes_and_faults_end_no_run(yard, fleet, scratch):
    command = "backends", "compare", "--rounds", 1, "--timeout", 5, "--out", scratch / "out"
    code, refusal = yard.json(*command)
    error = refusal["error"]
    most = error["details"]["backends"]["liar"]
    assert (code, error["effect"], error["hint"]["command"].endswith("--yes")) == (10, "none", True)
    assert f"at most {most['sandboxes'] * 20} USD for up to {most['sandboxes']} sandboxes" in error["message"]
    assert "backend leaky is billable, at a price that is not known" in error["message"]
    assert ([each.calls("create") for each in vars(fleet).values()], (scratch / "out").exists()) == ([[]] * 3, False)

    fleet.leaky.next("delete", *["silent"] * 500)
    fleet.broken.next("create", *["fail"] * 10)
    code, answer = yard.json(*command, "--yes")
    assert (code, answer["data"]) == (3, json.loads((scratch / "out/comparison.json").read_text()))
    results = {result["name"]: result for result in answer["data"]["backends"]}
    liar, leaky, broken = results["liar"], results["leaky"], results["broken"]
    for trouble in ('liar failed "network none is cut off"', "leaky has leftovers", "broken had failed starts"):
        assert trouble in answer["error"]["message"]
    assert (liar["status"], liar["cost"]["unit"], liar["cost"]["settled"]) == ("compared", "USD", True)
    assert float(liar["cost"]["amount"]) == pytest.approx(liar["usage_seconds"], abs=0.05)
    assert 2 < Decimal(liar["cost"]["amount"]) < Decimal(most["max_cost"]["amount"])
    assert (leaky["status"], leaky["clean_cleanups"], leaky["cost"]) == ("abandoned", 0, None)
    assert sorted(leaky["leftovers"]) == fleet.leaky.sandboxes() and len(leaky["leftovers"]) == 3
    assert (broken["status"], broken["failed_starts"], broken["metrics"]) == ("abandoned", 3, {})
    assert "it broke" in broken["reason"] and broken["checks"]["killed_client"]["status"] == "not_tested"
    assert "<td>unknown</td>" in (scratch / "out/comparison.html").read_text()

    # Whatever a config or a backend says stays text.
    markup = '</title></svg><script src="x">&amp;'
    source = json.dumps(answer["data"])
    for words in ("broken", "leaky", "liar", "it broke", "faulty", "sbx-", "requested by"):
        source = source.replace(words, json.dumps(markup)[1:-1])
    page = Page(page_of(Comparison.model_validate_json(source)))
    assert markup in page.text
    assert not {"script", "link", "img", "a"} & set(page.tags) and not {"src", "href"} & page.attributes


def test_ctrl_c_leaves_nothing_and_spares_the_sandboxes_of_others(yard, scratch):
    yard.configure(LOCAL)
    with yard.client.create() as bystander:
        command = [*SANDYARD, "backends", "compare", "--out", scratch / "out", "-o", "json"]
        heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
        with subprocess.Popen(command, env=yard.env, stdout=subprocess.PIPE, text=True, preexec_fn=heed) as process:
            [ours] = eventually(lambda: yard.client.list(labels={f"{LABEL}.purpose": "build"}, state="running"))
            process.send_signal(signal.SIGINT)
            error = json.load(process.stdout)["error"]
        assert (process.returncode, error["message"]) == (130, "interrupted; nothing of the run is left")
        infos = yard.client.list(labels={LABEL: ours.labels[LABEL]}, include_ended=True)
        assert {info.cleanup for info in infos} == {"confirmed"}
        assert [path.name for path in yard.folder_of(bystander).parent.iterdir()] == [bystander.id]


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (["hear"], 2, "there is no backend 'hear'; did you mean 'here'?"),
        (["--rounds", "0"], 2, "rounds"),
        (["--listen", "0.0.0.0"], 2, "give one address of this machine"),
        (["--listen-name", "*.internal"], 2, "give one host name"),
        (["--out", "/etc/passwd/out"], 2, "/etc/passwd is no folder"),
        (["--image", "some.invalid/image:1"], 1, "here cannot run images"),
    ],
)
def test_what_cannot_run_makes_nothing(yard, scratch, arguments, code, words):
    yard.configure(HOST)
    before = len(yard.client.list(include_ended=True))
    found, answer = yard.json("backends", "compare", *arguments, cwd=scratch)
    assert (found, len(yard.client.list(include_ended=True))) == (code, before)
    assert words in answer["error"]["message"]


def test_backends_alone_still_lists_them(yard):
    yard.configure(LOCAL + HOST)
    assert yard.cli("backends", "--refresh").stdout.split()[:3] == ["BACKEND", "local", "here"]
    answer = json.loads(yard.cli("backends", "-o", "json").stdout)
    assert [item["name"] for item in answer["data"]["items"]] == ["local", "here"]
