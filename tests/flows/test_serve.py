"""`trinity serve`, through its UI in Chromium and through its API. The tests share one server and one browser."""

import contextlib
import os
import re
import signal
import sqlite3
import subprocess
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.browser import CHROMIUM, DESKTOP, PHONE, browser_page
from tests.support.commands import real_command
from tests.support.holding import HeldModel, assert_every_call_is_recorded, tally
from tests.support.processes import marked, wait_until
from tests.support.projects import TASKS, run, write_project
from tests.support.server import ModelServer, Refusal
from tests.support.serving import PATIENCE, ServerApi, choose, fill_in, serving, submit
from trinity.core.errors import LimitReached
from trinity.core.text import dollars
from trinity.reports.diagnosis import diagnose
from trinity.reports.metrics import measure, metrics_of
from trinity.reports.page import page_of
from trinity.reports.verified import verified_runs

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="Chromium is not installed")
expect.set_options(timeout=PATIENCE)

PASSWORD = "a long: enough one"
HOSTILE = "<img src=x onerror=alert(1)> [a](http://b.example) `c` {d}"
#: Logs come newest first, and a launch's graph is drawn less often, since without a GPU it takes a whole core.
SETTINGS = """
requestAnimationFrame = draw => setTimeout(() => draw(performance.now()), document.querySelector("canvas") ? 500 : 16);
cancelAnimationFrame = id => clearTimeout(id);
if (origin !== "null") localStorage.setItem("prefect-log-sort-order", '"TIMESTAMP_DESC"');
"""
KEEPS_TO_ITS_COLUMN = """() => {
    const column = document.querySelector("[data-testid=markdown-display]:has(h1)");
    const isNarrow = each => each.scrollWidth <= column.clientWidth;
    return column && [column, ...column.querySelectorAll("table")].every(isNarrow);
}"""


@pytest.fixture(scope="module")
def priced(tmp_path_factory):
    """The report of a run at its cap, whose author's call reserves ten times what its test then really costs."""
    folder = tmp_path_factory.mktemp("priced")
    authoring = {"max_tokens": 8000, "proposers": 1, "review_rounds": 0, "code": False}
    with ModelServer() as model:
        project = partial(write_project, folder / "p", model.url, tasks=TASKS[:1], authoring=authoring)
        for cap in ({"max_calls": 43}, {"max_usd": 0.049}):
            with pytest.raises(LimitReached):
                run(project(limits=cap), folder / "run")
        report, usage = page_of([folder / "run"]), measure([run(project(), folder / "run")]).model_usage
    return SimpleNamespace(report=report, test_usd=usage.by_stage["route"].monetary_cost)


@pytest.fixture(scope="module")
def ui(tmp_path_factory, reference, priced):
    """It asks for the runs first, since no other event loop can run in this thread beside the browser's."""
    folder = tmp_path_factory.mktemp("ui")
    with ModelServer() as model:
        write_project(folder / "p", model.url, tasks=[TASKS[0] | {"id": HOSTILE}, *TASKS[1:]])
        with (
            serving(folder, "p", "--port", "0", TRINITY_PASSWORD=PASSWORD) as served,
            browser_page(http_credentials={"username": "anyone", "password": PASSWORD}) as page,
            ServerApi(served.url, PASSWORD) as api,
        ):
            page.set_default_timeout(PATIENCE)
            page.add_init_script(SETTINGS)
            page.goto(f"{served.url}/v2/deployments")
            page.get_by_placeholder("The value of TRINITY_PASSWORD").fill(PASSWORD)
            page.keyboard.press("Enter")
            expect(page.get_by_text(re.compile(r"\d+ Deployments"))).to_be_visible()
            log, idle = folder / "serve.log", set(marked(folder, ""))
            yield SimpleNamespace(folder=folder, url=served.url, page=page, api=api, model=model, log=log, idle=idle)
    assert served.returncode == 0 and "Traceback" not in log.read_text()
    wait_until(lambda: not marked(folder, ""))


@pytest.fixture
def page(ui):
    ui.page.set_viewport_size(DESKTOP)
    yield ui.page
    ui.page.goto("about:blank")


@pytest.fixture(scope="module")
def whole(ui):
    """The id of a launch of `run` that has completed."""
    launched = ui.api.launch("run")
    assert ui.api.ending(launched)["type"] == "COMPLETED"
    return launched


class HeldRun(HeldModel):
    """A project that makes one call at a time, and whose model keeps the reply back."""

    def __init__(self, ui, server, folder):
        super().__init__(server)
        self.ui, self.server, self.project, self.out = ui, server, folder / "p", folder / "run"
        self.fields = {"project": str(self.project), "out": str(self.out)}
        self.write()
        self.hold()

    def write(self, **limits):
        write_project(self.project, self.server.url, limits={"concurrency": 1} | limits)

    def launch(self, form):
        launched = self.ui.api.launch(form, **self.fields)
        self.wait_for_a_call()
        return launched

    @contextlib.contextmanager
    def stopping(self):
        """Wait after the block until the launch says that it is stopping."""
        before = self.ui.log.read_text().count("Stopping once")
        yield
        wait_until(lambda: self.ui.log.read_text().count("Stopping once") > before)

    def let_it_stop(self):
        """Answer the call in flight. The process must record it, make no other, and end with all its children."""
        sent = len(self.server.requests)
        self.hold()
        wait_until(lambda: set(marked(self.ui.folder, "")) <= self.ui.idle)
        assert len(self.server.requests) == sent
        assert_every_call_is_recorded(self.out, self.server)
        assert self.ui.api.running() == {}


@pytest.fixture
def held(ui, server, tmp_path):
    yield (held := HeldRun(ui, server, tmp_path))
    held.release()


def each_width(page):
    for size in (PHONE, DESKTOP):
        page.set_viewport_size(size)
        yield size


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def open_form(page, ui, name, /, **fields):
    page.goto(f"{ui.url}/v2/deployments/deployment/{ui.api.deployment(name)}")
    fill_in(page, **fields)


def newest_lines(page, ui, launched):
    page.goto(f"{ui.url}/v2/runs/flow-run/{launched}")
    return page.get_by_role("log").get_by_role("listitem")


def shot(page, name):
    """Keep a picture, if SCREENSHOTS names a folder for them."""
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}.png")


def first_screen(page, ui, launched, name, *texts):
    """Open a launch's page, which must say these things about its ending with no scrolling. Returns that box."""
    page.goto(f"{ui.url}/v2/runs/flow-run/{launched}")
    ending = page.get_by_role("region", name="How it ended")
    for text in texts:
        expect(ending).to_contain_text(text)
    for size in each_width(page):
        expect(ending).to_be_in_viewport(ratio=1)
        shot(page, f"{name}-{size['width']}")
    return ending


def report_of(ending, name):
    """Follow the link in a launch's ending, and return the text of the report's head."""
    ending.get_by_role("link", name="Open the full report").click()
    expect(ending.page.get_by_role("list", name="What to do next")).to_be_visible()
    shot(ending.page, f"{name}-report")
    return ending.page.locator("header").first.inner_text()


def pause(api, launched, name="Suspended"):
    timeout = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()
    details = {"pause_timeout": timeout, "pause_reschedule": name == "Suspended"}
    state = {"type": "PAUSED", "name": name, "state_details": details}
    api.post(f"/flow_runs/{launched}/set_state", json={"state": state, "force": True}).raise_for_status()


@contextlib.contextmanager
def database_being_written(ui):
    """Hold the write lock of Prefect's database for the first two seconds of the block, as a busy launch might."""
    database = sqlite3.connect(ui.folder / "p/.trinity-serve/prefect.db", timeout=60, check_same_thread=False)
    with contextlib.closing(database):
        database.execute("BEGIN IMMEDIATE")
        (writing := threading.Timer(2, database.commit)).start()
        try:
            yield
        finally:
            writing.join()


def test_the_list_and_the_terminal_say_where_to_start_and_every_form_is_described(ui, page):
    described = {each["name"]: each["description"] for each in ui.api.post("/deployments/filter").json()}
    assert described.pop("run") and len({*described.values()}) == len(described)
    assert all("start with `run`" in each for each in described.values())

    page.goto(f"{ui.url}/v2/deployments")
    hint = "getComputedStyle(document.querySelector('[title=run]') ?? document.body, '::after').content"
    for _ in each_width(page):
        wait_until(lambda: "start here" in page.evaluate(hint), every=0.5)
    page.get_by_role("link", name="run", exact=True).click()
    page.get_by_role("tab", name="Description").click()
    for _ in each_width(page):
        expect(page.get_by_text("Start here.")).to_be_visible()
        wait_until(lambda: fits(page))

    page.goto(re.search("Start with the `run` form.*: (http.*)", ui.log.read_text())[1])
    for _ in each_width(page):
        expect(page.get_by_text(re.compile("cannot be undone.*Cancel its launch first"))).to_be_in_viewport()


def test_the_log_ends_with_the_verdict_and_printed_links_open_the_new_ui(ui, page, whole):
    printed = re.findall(r"View at (\S+)", ui.log.read_text())
    assert printed and all(link.startswith(f"{ui.url}/v2/runs/") for link in printed)
    page.goto(next(link for link in printed if whole in link))
    expect(page.get_by_role("tab", name="Subflow Runs")).to_be_visible()

    lines = page.get_by_role("log").get_by_role("listitem")
    with verified_runs([ui.folder / "p/run"]) as [source]:
        diagnosis = diagnose(source, metrics_of([source]), "form")
    expect(lines.first).to_contain_text(f"Finished in state Completed('{diagnosis.verdict} Next: ship it.")
    expect(lines.nth(1)).to_contain_text("\n".join(diagnosis.lines()).replace(f"{ui.folder}/", ""))
    expect(lines.nth(2).get_by_role("link")).to_have_attribute("href", f"{ui.url}/reports/{whole}")
    for _ in each_width(page):
        wait_until(lambda: lines.nth(1).get_by_text(diagnosis.verdict).bounding_box()["width"] > 200 and fits(page))
    assert "The run's folder is p/run" in ui.api.post("/logs/filter").text


def test_the_first_screen_has_the_verdict_the_next_step_and_the_report(ui, page, whole):
    ending = first_screen(page, ui, whole, "better", "The trained agent is better: +", "Next: ship it.")
    page.get_by_role("link", name="Runs", exact=True).last.click()
    expect(ending).to_have_count(0)
    page.go_back()
    head = report_of(ending, "better")
    assert "Next: ship it." in head and "fresh cases" not in head


def test_evaluate_works_as_it_is_filled_in_and_a_win_on_used_cases_is_not_to_be_shipped(ui, page, whole):
    open_form(page, ui, "evaluate")
    launched = submit(page)
    page.goto("about:blank")
    assert ui.api.ending(launched)["type"] == "COMPLETED"
    ending = first_screen(page, ui, launched, "used", "The trained agent is better", "Next: test it on 12 fresh")
    head = report_of(ending, "used")
    assert "Only a test on fresh cases settles it" in head and "ship it" not in head.lower()


def test_each_stage_is_a_flow_with_named_tasks(ui, whole):
    flows = {flow["name"] for flow in ui.api.post("/flows/filter").json()}
    assert flows >= {"trinity-explore", "trinity-analyse", "trinity-train", "trinity-route"}
    wait_until(lambda: f"explore {HOSTILE}" in {task["name"] for task in ui.api.post("/task_runs/filter").json()})


def test_the_artifacts_keep_to_their_column_and_the_report_cannot_reach_the_ui(ui, page, whole):
    def open_artifact(key):
        page.get_by_role("heading", name=key, exact=True).click()
        expect(shown.get_by_role("heading").first).to_be_visible()

    shown = page.get_by_test_id("markdown-display")
    page.goto(f"{ui.url}/v2/runs/flow-run/{whole}?tab=Artifacts")
    card = page.get_by_role("link").filter(has_text="PROGRESS").filter(has_text="explore")
    expect(card).to_contain_text(re.compile(r"█{16} 100%\s*(\d+) of \1 done"))
    for key, part, text in (
        (
            "spend",
            page.get_by_role("row").last,
            re.compile(rf"total\s*\S+\s*{measure([ui.folder / 'p/run']).model_usage.calls}"),
        ),
        ("scores", shown, re.compile(r"agent is better.*What to do next\s*Ship it", re.DOTALL)),
        ("tree", shown.locator("li li"), [HOSTILE]),
    ):
        open_artifact(key)
        expect(part).to_contain_text(text)
        assert shown.locator("img, a").count() == 0
        for _ in each_width(page):
            page.wait_for_function(KEEPS_TO_ITS_COLUMN)
            wait_until(lambda: fits(page))
        page.go_back()

    page.get_by_role("link", name="Open the full report").click()
    expect(page).to_have_url(f"{ui.url}/reports/{whole}")
    expect(page.get_by_text("The trained agent is better").first).to_be_visible()
    assert HOSTILE in page.locator("body").inner_text() and page.locator("img[src=x]").count() == 0
    expect(page.get_by_text(re.compile(r"Card #\d+")).first).to_be_attached()  # The page's script has run.
    expect(page.get_by_text("trinity export p/run").first).to_be_visible()
    assert page.evaluate("origin") == "null"


def test_other_origins_and_wrong_passwords_are_refused_and_no_file_but_a_report_is_given_out(ui, whole):
    def status(path, auth=("", PASSWORD), **headers):
        return httpx2.get(f"{ui.url}/reports/{path}", auth=auth, headers=headers).status_code

    assert httpx2.post(f"{ui.url}/api/deployments/filter").status_code == 401
    assert ui.api.post("/deployments/filter", headers={"origin": "http://other.example"}).status_code == 403
    with pytest.raises(InvalidStatus, match="403"):
        connect(f"ws{ui.url[4:]}/api/events/out", origin="http://other.example", proxy=None)

    assert status(whole) == ui.api.get(f"{ui.url}/reports/{whole}").status_code == 200
    assert status(whole, None) == status(whole, ("", "wrong")) == status(whole, None, authorization="Basic ?") == 401
    assert status(whole, origin="http://other.example") == 403
    (ui.folder / "p/.trinity-serve/other.html").write_text("private")
    for path in ("", uuid.uuid4(), f"{whole}.html", "..%2Fother", "..%2Fprefect.db", f"{whole}%00"):
        assert status(path) == 404


def test_a_form_stops_at_the_cap_goes_on_with_its_spend_in_view_is_cancelled_and_is_retried(ui, page, held):
    held.write(max_calls=2)
    held.release()
    open_form(page, ui, "run", name="First-Try {out}", **held.fields)
    with database_being_written(ui):
        capped = submit(page)
    expect(page.get_by_text("scheduled to start now")).to_be_visible()
    assert ui.api.ending(capped)["name"] == "Capped"
    error = newest_lines(page, ui, capped).filter(has_text="ERROR").last
    expect(error).to_contain_text("launch the same form to go on")
    expect(page.get_by_title("First-Try {out}")).to_be_visible()
    assert not re.search("same command|`trinity |Ctrl-C", page.get_by_role("log").inner_text())
    head = report_of(first_screen(page, ui, capped, "capped", "Stopped at limits.max_calls = 2"), "capped")
    assert "The run stopped at its cap" in head and "Next: raise the cap." in head

    held.write()
    held.hold()
    launched = held.launch("run")
    ui.api.patch(f"/flow_runs/{launched}", json={"name": "A name that is too long for a phone"})
    lines = newest_lines(page, ui, launched)
    for _ in each_width(page):
        held.hold()
        held.wait_for_a_call()
        calls = len(held.server.requests) - 1
        spent = re.escape(dollars(measure([held.out]).model_usage.monetary_cost)[:-1]) + r"\d"
        line = lines.filter(has_text=re.compile(rf"explore \d+/\d+, so far {calls} calls, {spent}")).first
        expect(line).to_be_visible()
        figure = re.search(spent, line.inner_text())[0]
        page.evaluate("scrollTo(0, 0)")
        expect(page.get_by_text(f"{figure} spent").locator("visible=true")).to_be_in_viewport(ratio=1)
    page.get_by_role("tab", name="Artifacts").click()
    card = page.get_by_role("link").filter(has_text="PROGRESS").filter(has_text="explore")
    expect(card).to_contain_text(re.compile(rf"░ \d+%\s*\d+ of \d+ done\s*So far {calls} calls"))

    page.set_viewport_size(PHONE)
    open_form(page, ui, "run", **held.fields)
    page.get_by_role("switch", name="finish").click()
    finishing = submit(page)
    page.goto("about:blank")
    assert ui.api.ending(finishing)["type"] == "FAILED"
    assert "choose Cancel on its page, and then launch again" in ui.api.ending(finishing)["message"]

    # These are due tomorrow, so that none starts a process.
    tomorrow = {"scheduled_time": (datetime.now(UTC) + timedelta(days=1)).isoformat()}
    form = {"parameters": {"run": "nowhere"}, "state": {"type": "SCHEDULED", "state_details": tomorrow}}
    route = f"/deployments/{ui.api.deployment('metrics')}/create_flow_run"
    with ThreadPoolExecutor(4) as pool:
        submitted = {*pool.map(lambda _: ui.api.post(route, json=form).raise_for_status().json()["id"], range(20))}
    due = ui.api.post("/flow_runs/filter", json={"flow_runs": {"state": {"type": {"any_": ["SCHEDULED"]}}}}).json()
    assert len(submitted) == 20 and submitted == {each["id"] for each in due}
    assert ui.api.state(launched)["type"] == "RUNNING"

    page.set_viewport_size(DESKTOP)
    with held.stopping():
        choose(page, ui.url, launched, "Cancel", "Cancel Flow Run")
    held.let_it_stop()
    assert ui.api.ending(launched)["type"] == "CANCELLED"
    ending = first_screen(page, ui, launched, "cancelled", "Cancelled.", "To go on, choose Retry")
    assert "The run was stopped" in report_of(ending, "cancelled")

    # Retry goes on, and meets a key that is no longer valid.
    def refuse(body):
        raise Refusal(401, "invalid key")

    held.server.policy = refuse
    choose(page, ui.url, launched, "Retry", "Retry")
    assert ui.api.ending(launched)["type"] == "FAILED"
    head = report_of(first_screen(page, ui, launched, "401", "401", "Fix that, then launch the same form"), "401")
    assert "The run was halted" in head and "401" in head and "Next: fix the cause." in head
    assert not re.search("let it go on|same command", head)


def test_a_paused_launch_goes_on_when_resumed_even_before_it_has_stopped_and_pays_once(ui, page, held, reference):
    launched = held.launch("explore")
    with held.stopping():
        choose(page, ui.url, launched, "Pause", "Pause Flow Run")
    held.let_it_stop()
    state = ui.api.state(launched)
    assert (state["name"], state["state_details"]["pause_timeout"]) == ("Suspended", None)
    choose(page, ui.url, launched, "Resume", "Resume")

    # Prefect's API has a second kind of pause, which expects the process to stay.
    held.wait_for_a_call()
    with held.stopping():
        pause(ui.api, launched, "Paused")
    wait_until(lambda: ui.api.state(launched)["message"])
    assert ui.api.post(f"/flow_runs/{launched}/resume").json()["status"] == "ACCEPT"
    held.release()
    assert ui.api.ending(launched)["type"] == "COMPLETED"
    assert (held.out / "explore/runs.json").read_text() == (reference.run / "explore/runs.json").read_text()
    assert tally(held.server.requests) == tally(reference.requests[: len(held.server.requests)])
    first_screen(page, ui, launched, "stage", "Next: go on with analyse. Launch the analyse form with out = ")


def test_the_caps_message_prices_the_test_at_about_its_cost(page, priced):
    page.set_content(priced.report)
    shot(page, "price-report")
    said = page.locator("header").first.inner_text()
    price, reserve = map(float, re.search(r"about \d+ calls and \$(\S+)\. .* leaves \$(\S+)\.", said).groups())
    assert price == pytest.approx(priced.test_usd, rel=0.2) and reserve > 10 * priced.test_usd


def test_deleting_a_launch_or_its_running_stage_stops_it(ui, held):
    for doomed in (lambda launched: launched, lambda _: ui.api.running()["explore"]):
        flow_run = doomed(held.launch("run"))
        with held.stopping(), database_being_written(ui):
            ui.api.delete(f"/flow_runs/{flow_run}").raise_for_status()
        held.let_it_stop()


def test_a_command_that_shows_in_the_ui_is_stopped_by_a_signal_and_from_there(ui, held, tmp_path):
    theirs = {"PREFECT_API_URL": f"{ui.url}/api", "PREFECT_API_AUTH_STRING": PASSWORD, "PREFECT_HOME": str(tmp_path)}
    arguments = real_command("run", held.project, "--out", held.out)
    variables = os.environ | theirs | {"MARK": str(ui.folder)}
    for how in (signal.SIGINT, signal.SIGTERM, "pause", "delete"):
        with subprocess.Popen(arguments, env=variables, stderr=subprocess.PIPE, text=True) as process:
            try:
                held.wait_for_a_call()
                flow_run = ui.api.running()["run"]
                if isinstance(how, signal.Signals):
                    process.send_signal(how)
                elif how == "pause":
                    pause(ui.api, flow_run)
                else:
                    ui.api.delete(f"/flow_runs/{flow_run}")
                assert any(line.startswith("Stopping once") for line in process.stderr)
                held.let_it_stop()
                said = process.stderr.read()
                process.wait(60)
            finally:
                process.kill()
        assert (process.returncode, "Traceback" in said) == (130, False), said
        assert said.splitlines()[-1] == "Interrupted. Run the same command to go on."
        assert how == "delete" or ui.api.state(flow_run)["type"] == "CANCELLED"


def test_the_users_own_server_gets_the_forms_and_a_mistake_is_one_message(ui, page, finished, tmp_path):
    theirs = {"PREFECT_API_URL": f"{ui.url}/api", "PREFECT_HOME": str(tmp_path)}
    refused = subprocess.run(real_command("serve"), env=os.environ | theirs, capture_output=True, text=True)
    assert refused.returncode == 1 and "PREFECT_API_AUTH_STRING" in refused.stderr

    # It deploys the same forms again, with the same defaults.
    (tmp_path / "p").symlink_to(ui.folder / "p")
    with serving(tmp_path, "p", PREFECT_API_AUTH_STRING=PASSWORD, **theirs):
        good = ui.api.launch("metrics", run=str(finished))
        bad = ui.api.launch("explore", project="nowhere", out=str(tmp_path / "run"))
        assert ui.api.ending(good)["type"] == "COMPLETED"
        assert ui.api.ending(bad)["type"] == "FAILED" and "nowhere" in ui.api.ending(bad)["message"]
    ending = first_screen(page, ui, bad, "path", "Correct the field project.", "Paths start from /")
    assert "trinity init" not in ending.inner_text() and ending.get_by_role("link").count() == 0
    artifacts = ui.api.post("/artifacts/filter", json={"artifacts": {"flow_run_id": {"any_": [good]}}}).json()
    assert {each["key"] for each in artifacts} >= {"tree", "scores", "spend"}
    logs = ui.api.post("/logs/filter", json={"logs": {"flow_run_id": {"any_": [good, bad]}}}).text
    assert "nowhere" in logs and not re.search(f"Traceback|{PASSWORD}", logs)
