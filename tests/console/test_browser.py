"""The console in real Chromium, against real sandboxes."""

import re
import time

import pytest
from playwright.sync_api import expect

from support.browser import running_chromium
from support.dev_server import serving
from support.engines import busybox_root
from support.harness import Served, refusal

pytestmark = pytest.mark.engines

MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def window():
    """One for all the tests, since a new one costs more than most of them do."""
    with running_chromium() as browser:
        page, wrong = browser.new_context().new_page(), []
        page.on("pageerror", wrong.append)
        page.on("dialog", lambda dialog: (wrong.append(dialog.message), dialog.dismiss()))
        page.on(
            "console", lambda said: "Failed to load" in said.text or said.type != "error" or wrong.append(said.text)
        )
        yield page, wrong


@pytest.fixture
def page(window):
    """No script may fail, open an alert or break the policy, which any call to another host would."""
    page, wrong = window
    wrong.clear()
    page.set_viewport_size({"width": 1200, "height": 700})
    page.emulate_media(color_scheme="light")
    yield page
    page.evaluate("localStorage.clear(), sessionStorage.clear()")
    page.goto("about:blank")
    page.context.clear_cookies()
    assert wrong == []


def enter(page, client, route=None):
    page.goto(client.console_ticket().url)
    expect(page.get_by_role("heading", name="Sandboxes", exact=True)).to_be_visible()
    if route:
        page.goto(f"{page.url}#/{route}")


def press(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def sees(page, text):
    expect(page.locator("body")).to_contain_text(text)


def test_the_private_server_from_a_link_to_signing_out(page, shared):
    link, before = shared.client.console_ticket().url, page.evaluate("history.length")
    page.goto(link)
    expect(page.get_by_role("link", name="Approvals")).to_be_visible()
    assert (page.url, page.evaluate("[document.cookie, history.length]")) == (link.partition("#")[0], ["", before + 1])
    page.reload()
    press(page, "Sign out")
    expect(page.get_by_label("API key")).to_be_focused()
    assert (page.context.cookies(), page.evaluate("localStorage.length")) == ([], 0)
    page.goto(link)
    sees(page, "This link has been used")


def test_a_pasted_key_signs_in_until_it_is_revoked(page, server, admin, tenant):
    key = server.key(tenant)
    page.goto(f"{server.url}/console")
    for given, answer in (("sy_wrong", "knows no such key"), (f" {key.key} ", "No live sandboxes")):
        page.get_by_label("API key").fill(given)
        page.keyboard.press("Enter")
        sees(page, answer)
    assert key.key not in str(page.context.storage_state())
    admin.keys.revoke(key.id)
    sees(page, f"Key {key.id} is revoked")


def test_the_list_is_live_filtered_and_paged(page, admin):
    enter(page, admin)
    sees(page, "sandyard create --name demo")
    admin.create(name="first", backend="metered", confirm=True, labels={"team": MARKUP}, task_id="night run", ttl="30m")
    rows = page.locator("tbody tr")
    expect(rows).to_have_text([re.compile(rf"first.*ready.*{re.escape(MARKUP)}.*(30|29)m.* USD")])
    for number in range(50):
        admin.create(name=f"box-{number}")
    expect(rows.first).to_contain_text("box-49")
    expect(rows).to_have_count(50)
    press(page, "Older")
    expect(rows).to_have_text([re.compile("first")])
    searches = {"box-4": 11, "no box": 0, 'task:"night run"': 1, "owner:nobody": 0, f'"team={MARKUP}"': 1}
    for text, count in searches.items():
        page.get_by_label("Search").fill(text)
        expect(rows).to_have_count(count)
    page.get_by_label("State").select_option("Ended")
    sees(page, "No sandbox matches")
    admin.connect("first").delete()
    page.reload()
    expect(rows).to_have_text([re.compile("first.*deleted")])


def test_a_command_is_run_followed_and_killed_and_its_output_stays_text(page, admin):
    box = admin.create()
    enter(page, admin, f"sandboxes/{box.id}")
    command, output = page.get_by_label("Command"), page.get_by_label("Output")
    command.fill(
        rf"printf '\033[31m{MARKUP}\n1%%\r99%%\n\303'; until [ -e go ]; do sleep .1; done; printf '\251'; sleep 99"
    )
    command.press("Enter")
    expect(output).to_have_text(f"{MARKUP} 99%")
    box.files.write("go", "")
    expect(output).to_have_text(f"{MARKUP} 99% é")
    press(page, "Kill")
    expect(page.locator(".output .badge")).to_have_text(re.compile("cancelled|signal 9"))
    command.fill("seq 100000; exit 3")
    command.press("Enter")
    expect(page.locator(".output .badge")).to_have_text("exit 3")
    expect(output).to_have_text(re.compile(r"^Earlier output is not shown.*\n100000\n$", re.S))
    follow(page, "Timeline")
    expect(page.locator("tbody tr").first).to_contain_text("exit 3")
    sees(page, "requested by analyst")
    page.get_by_role("link", name=MARKUP).first.click()
    expect(output).to_have_text(f"{MARKUP} 99% é")


def test_a_stack_is_changed_as_a_whole_on_a_page_that_its_services_link_to(page, admin):
    def offers(*names):
        expect(page.locator("header.heading .tools button")).to_have_text([*names])

    admin.images.import_([busybox_root()], "busybox:1")
    idle = {"image": "busybox:1", "command": ["sleep", "600"], "stop_grace_period": 0}
    services = {"web": {**idle, "networks": {"back": {}}, "ports": [{"target": 80}]}, "db": idle}
    stack = admin.stacks.create({"name": "shop", "services": services, "networks": {"back": {}}})
    lapsed = admin.stacks.create({"services": {"only": idle}, "ttl": 5, "on_expiry": "stop"})
    enter(page, admin)
    sees(page, f"web in {stack.id}")
    follow(page, stack["db"].id)
    offers("Stop")
    press(page, "Stop")
    press(page, "Stop")
    offers("Resume")
    follow(page, stack.id)
    address = stack.latest.services["web"].addresses["back"]
    expect(page.locator("tbody tr", has_text="web")).to_have_text(re.compile(f"ready.*back: {address}.*80.*busybox:1"))
    offers("Extend stack", "Stop stack", "Resume stack", "Delete stack")
    press(page, "Stop stack")
    press(page, "Stop")
    offers("Resume stack", "Delete stack")
    press(page, "Resume stack")
    offers("Extend stack", "Stop stack", "Delete stack")
    assert all(box.exec("true").ok for box in stack.values())
    press(page, "Extend stack")
    page.get_by_label("Let it live").fill("3h")
    press(page, "Extend")
    sees(page, re.compile("2h ?59m"))
    press(page, "Delete stack")
    press(page, "Delete")
    sees(page, "The stack is deleted, and its cleanup is confirmed")
    offers()
    assert [info.stack_id for info in admin.list()] == [lapsed.id]

    page.goto(page.url.replace(stack.id, lapsed.id))
    offers("Resume stack", "Delete stack")
    follow(page, "only")
    sees(page, "Files kept for")
    offers()

    waiting = {**idle, "depends_on": {"seed": {"condition": "service_completed_successfully"}}}
    seed = {**idle, "command": ["sh", "-c", f"echo '{MARKUP}'; exit 3"]}
    failed = refusal(admin.stacks.create, {"services": {"seed": seed, "app": waiting}})
    page.goto(f"{page.url.partition('#')[0]}#/stacks/{failed.details['stack_id']}")
    expect(page.locator(".notice.bad")).to_contain_text(MARKUP)


def test_a_lost_answer_is_not_called_a_failure_and_nor_is_the_end_of_a_sandbox(page, admin):
    def lose_and_then_refuse(route):
        if box.processes():
            route.fulfill(status=503, json={"error": {"code": "UNAVAILABLE", "effect": "none", "message": "starting"}})
        else:
            route.fetch()
            route.abort()

    box = admin.create()
    enter(page, admin, f"sandboxes/{box.id}")
    page.route("**/processes", lose_and_then_refuse, times=2)
    page.get_by_label("Command").fill("echo so far; sleep 600")
    page.keyboard.press("Enter")
    sees(page, "Starting; the request may have taken effect")
    sees(page, box.processes()[0].request_id)
    expect(page.get_by_label("Output")).to_have_text("so far")
    box.delete()
    sees(page, "its sandbox ended first")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_files_of_any_name_are_browsed_shown_as_text_and_downloaded(page, admin):
    box, html = admin.create(), "<script>alert(1)</script>"
    box.files.write(f"{MARKUP}/a #?%41&=.html", html)
    box.exec(r"printf 'not UTF-8' > $'\xff'; ln -s $'\xff' link; head -c 300000 /dev/urandom > big").check()
    enter(page, admin, f"sandboxes/{box.id}/files")
    with page.expect_download() as saved:
        press(page, "Download big")
    assert saved.value.path().read_bytes() == box.files.read("big")
    for name in (r"\udcff", "link"):
        follow(page, name)
        expect(page.get_by_label("Contents")).to_have_text("not UTF-8")
        follow(page, "workspace")
    follow(page, MARKUP)
    follow(page, "a #?%41&=.html")
    expect(page.get_by_label("Contents")).to_have_text(html)
    with page.expect_download() as saved:
        press(page, "Download a #?%41&=.html")
    assert (saved.value.path().read_text(), len(page.context.pages)) == (html, 1)


def test_a_previews_page_gets_neither_half_of_the_session_and_cannot_use_or_frame_the_console(page, server, admin):
    box = serving(admin.create(allow="allowed.invalid"), "127.0.0.1")
    box.exec("getent hosts blocked.invalid")
    enter(page, admin, f"sandboxes/{box.id}/network")
    sees(page, "blocked.invalid was denied")
    follow(page, "Ports")
    page.get_by_label("Port", exact=True).fill("3000")
    press(page, "Expose")
    with page.context.expect_page() as opened:
        page.get_by_role("link", name="127.0.0.1").click()
    sees(preview := opened.value, "host")
    assert "sandyard_console" not in preview.content()
    assert preview.evaluate("[opener, localStorage.length, document.cookie]") == [None, 0, ""]
    route, call = (
        f"{server.url}/v1/sandboxes/{box.id}/stop",
        "{method: 'POST', mode: 'no-cors', credentials: 'include'}",
    )
    preview.evaluate(f"url => fetch(url, {call}).then(() => {{}})", route)
    assert (server.log()[-1]["error"], box.info().usable) == ("UNAUTHENTICATED/no_key", True)
    with preview.expect_console_message(lambda said: "frame-ancestors" in said.text):
        frame = "src => document.body.append(Object.assign(document.createElement('iframe'), {src}))"
        preview.evaluate(frame, f"{server.url}/console")
    preview.close()
    press(page, "Close port 3000")
    sees(page, "No port is exposed")


def test_more_time_on_a_billable_backend_is_asked_about_with_its_price(page, own):
    own.configure('[backends.paid]\ndriver = "local"\nprice = { per_hour = "3.6", unit = "USD" }\n')
    with Served(own) as served:
        admin = served.client("default", "admin")
        with admin.create(name="paid", confirm=True) as box:
            enter(page, admin, "sandboxes/paid/files")
            press(page, "Extend")
            page.keyboard.press("Enter")
            sees(page, "at most 3.6 USD")
            assert box.info().expires_at.timestamp() < time.time() + 1000
            press(page, "Accept")
            sees(page, "It now lives until")
            assert box.info().expires_at.timestamp() > time.time() + 3000


def test_an_extension_goes_through_once_it_is_approved(page, admin):
    admin.create(name="paid", backend="metered", confirm=True)
    enter(page, admin, "sandboxes/paid/files")
    for answer in ("needs an admin's approval", "It now lives until"):
        for pending in admin.approvals.list():
            admin.approvals.approve(pending.id)
        press(page, "Extend")
        page.get_by_role("textbox").fill("5h")
        page.keyboard.press("Enter")
        press(page, "Accept")
        sees(page, answer)


def test_extend_stop_resume_and_delete(page, admin):
    box = admin.create(name="dev")
    enter(page, admin, "sandboxes/dev/files")
    for ttl, answer in (("soon", "is not a duration"), ("2h", "It now lives until")):
        press(page, "Extend")
        page.get_by_role("textbox").fill(ttl)
        page.keyboard.press("Enter")
        sees(page, answer)
    assert box.info().expires_at.timestamp() > time.time() + 3600
    press(page, "Stop")
    press(page, "Stop")
    sees(page, "This sandbox is stopped")
    press(page, "Resume")
    sees(page, "This folder is empty")
    press(page, "Delete")
    page.keyboard.press("Enter")  # on Cancel
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert box.info().usable
    press(page, "Delete")
    press(page, "Delete")
    sees(page, "It is deleted, and its cleanup is confirmed")
    expect(page.locator("main button")).to_have_count(0)


def test_a_viewer_sees_all_but_no_control(page, server, admin, tenant):
    box = admin.create()
    box.spawn("echo busy; sleep 600")
    box.ports.expose(3000)
    enter(page, server.client(tenant, "viewer"), f"sandboxes/{box.id}")
    controls = page.locator("main").locator("button:visible, input")
    expect(page.get_by_label("Output")).to_have_text("busy")
    expect(controls).to_have_count(0)
    for tab, text in (("Ports", "Hidden from this key"), ("Backends", "metered")):
        follow(page, tab)
        sees(page, text)
        expect(controls).to_have_count(0)
    expect(page.get_by_label("Sections").get_by_role("link")).to_have_text(["Sandboxes", "Backends", "Quotas", "Usage"])
    expect(page.get_by_role("combobox", name="Tenant")).to_have_count(0)


def test_an_operator_decides_approvals_and_changes_tenant(page, server, admin, tenant):
    asked = [refusal(admin.create, ttl=ttl, request_id=ttl).details["approval_id"] for ttl in ("5h", "6h")]
    enter(page, server.own.client, "approvals")
    expect(page.locator(".count")).to_have_text("2")
    page.get_by_label("Note").first.fill(MARKUP)
    press(page, "Deny")
    expect(page.get_by_role("article")).to_have_count(1)
    press(page, "Approve")
    sees(page, "Nothing to decide")
    decided = [(each.status, each.note) for each in map(admin.approvals.get, asked)]
    assert decided == [("approved", MARKUP), ("denied", None)]
    box = admin.create(ttl="5h", request_id="5h")
    follow(page, "Sandboxes")
    page.get_by_role("combobox", name="Tenant").select_option(tenant)
    sees(page, box.id)


def test_backends_quotas_and_plots_by_keyboard_in_the_dark_on_a_phone(page, admin):
    admin.create(name="a-name-that-is-long-" * 3 + "x", backend="metered", confirm=True).exec("true")
    page.set_viewport_size({"width": 360, "height": 700})
    page.emulate_media(color_scheme="dark")
    enter(page, admin)
    expect(page.locator("body")).to_have_css("background-color", "rgb(18, 19, 22)")
    for keys, text in {
        "": "ready",
        "j Enter": "exit 0",
        "g b": "36 USD an hour",
        "g q": "1 of 60",
        "g u": "analyst",
    }.items():
        for key in keys.split():
            page.keyboard.press(key)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate("document.documentElement.scrollWidth") == 360, keys
    expect(page.get_by_role("figure").filter(has=page.locator(".bar, circle"))).to_have_count(5)
    (plot := page.get_by_role("figure").nth(1)).get_by_role("img").first.focus()
    page.keyboard.press("ArrowLeft")
    page.keyboard.press("ArrowLeft")
    expect(plot.locator(".legend")).to_contain_text("started0from")
    press(page, "Account")
    page.get_by_role("combobox", name="Theme").select_option("Light")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(248, 247, 244)")


@pytest.mark.long
def test_it_says_when_the_server_is_away_and_loses_no_output_meanwhile(page, admin):
    box = admin.create()
    box.spawn("echo one; until [ -e go ]; do sleep .1; done; echo two")
    enter(page, admin, f"sandboxes/{box.id}")
    expect(page.get_by_label("Output")).to_have_text("one")
    page.context.set_offline(True)
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")  # which drops its stream
    sees(page, "The server does not answer")
    box.files.write("go", "")
    page.context.set_offline(False)
    expect(page.get_by_label("Output")).to_have_text("one two")
    expect(page.get_by_role("alert")).to_have_count(0)
