"""What the Prefect UI shows, in Chromium at a desktop's width and a phone's. The tests share one server."""

import contextlib
import re
import sqlite3
import threading
import time
import uuid
from types import SimpleNamespace

import httpx2
import pytest
from playwright.sync_api import expect

from tests.support.browser import CHROMIUM, DESKTOP, PHONE, browser_page
from tests.support.processes import wait_until
from tests.support.projects import TASKS, write_project
from tests.support.server import ModelServer, follower
from tests.support.serving import PATIENCE, api_of, ending, fill_in, launch, launch_by_api, serving, submit
from trinity.reports.diagnosis.diagnosis import diagnose
from trinity.reports.metrics import measure, measure_sources
from trinity.reports.sources import opened
from trinity.reports.words import dollars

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


class Turnstile:
    """A model that answers only as many calls as it has been allowed."""

    def __init__(self):
        self._allowed = threading.Semaphore(0)
        self.allow = self._allowed.release

    def __call__(self, body):
        self._allowed.acquire(timeout=1800)
        return follower(body)


@pytest.fixture(scope="module")
def ui(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ui")
    with ModelServer() as model:
        write_project(folder / "p", model.url, tasks=[TASKS[0] | {"id": HOSTILE}, *TASKS[1:]])
        with (
            serving(folder, "p", "--port", "0", TRINITY_PASSWORD=PASSWORD) as served,
            browser_page(http_credentials={"username": "anyone", "password": PASSWORD}) as page,
            api_of(served.url, PASSWORD) as api,
        ):
            page.set_default_timeout(PATIENCE)
            page.add_init_script(SETTINGS)
            page.goto(f"{served.url}/v2/deployments")
            page.locator("[type=password]").fill(PASSWORD)
            page.keyboard.press("Enter")
            expect(page.get_by_text("9 Deployments")).to_be_visible()
            yield SimpleNamespace(folder=folder, url=served.url, page=page, api=api, model=model)


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def page(request, ui):
    ui.page.set_viewport_size(request.param)
    yield ui.page
    ui.page.goto("about:blank")


@pytest.fixture(scope="module")
def whole(ui):
    """The id of a launch of `run` that has completed."""
    launched = launch_by_api(ui.api, "run")
    assert ending(ui.api, launched)["type"] == "COMPLETED"
    return launched


@pytest.fixture(scope="module")
def training(ui):
    """A launch that is in the middle of its one training turn, and gets a reply only when a test allows it."""
    with ModelServer(turnstile := Turnstile()) as model:
        patient = {"timeout_seconds": 1800}
        write_project(ui.folder / "held", model.url, tasks=TASKS[:1], model=patient, limits={"concurrency": 1})
        launched = launch_by_api(ui.api, "run", project="held", out="held/run")
        ui.api.patch(f"/flow_runs/{launched}", json={"name": "A name that is too long for a phone"})

        def answer_one():
            before = len(model.requests)
            turnstile.allow()
            wait_until(lambda: len(model.requests) > before, 200)

        wait_until(lambda: model.requests, 200)
        while not (ui.folder / "held/run/train").exists():
            answer_one()
        yield SimpleNamespace(id=launched, answer_one=answer_one, requests=model.requests)
        ui.api.post(f"/flow_runs/{launched}/set_state", json={"state": {"type": "CANCELLING"}})
        turnstile.allow(10_000)


def deployment(ui, name):
    return f"{ui.url}/v2/deployments/deployment/{ui.api.get(f'/deployments/name/trinity/{name}').json()['id']}"


def open_artifact(page, ui, launched, key):
    page.goto(f"{ui.url}/v2/runs/flow-run/{launched}?tab=Artifacts")
    page.get_by_role("heading", name=key, exact=True).click()
    shown = page.get_by_test_id("markdown-display")
    expect(shown.get_by_role("heading").first).to_be_visible()
    return shown


def newest_lines(page, ui, launched):
    page.goto(f"{ui.url}/v2/runs/flow-run/{launched}")
    return page.get_by_role("log").get_by_role("listitem")


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_list_and_the_terminal_say_where_to_start_and_every_form_is_described(ui, page):
    page.goto(f"{ui.url}/v2/deployments")
    hint = "getComputedStyle(document.querySelector('[title=run]') ?? document.body, '::after').content"
    wait_until(lambda: "start here" in page.evaluate(hint), every=0.5)
    described = {each["name"]: each["description"] for each in ui.api.post("/deployments/filter").json()}
    assert described.pop("run") and len({*described.values()}) == 8
    assert all("start with `run`" in each for each in described.values())
    for name in ("run", "train"):
        page.get_by_role("link", name=name, exact=True).click()
        page.get_by_role("tab", name="Description").click()
        expect(page.get_by_text("Start here." if name == "run" else "start with run")).to_be_visible()
        assert fits(page)
        page.get_by_role("main").get_by_role("link", name="Deployments").first.click()

    page.goto(re.search("Start with the `run` form.*: (http.*)", (ui.folder / "serve.log").read_text())[1])
    expect(page.get_by_text(re.compile("cannot be undone.*Cancel its launch first"))).to_be_in_viewport()


def test_the_log_ends_with_the_verdict_and_printed_links_open_the_new_ui(ui, page, whole):
    lines = newest_lines(page, ui, whole)
    with opened([ui.folder / "p/run"]) as [source]:
        diagnosis = diagnose(source, measure_sources([source]), "form")
    expect(lines.first).to_contain_text(f"Finished in state Completed('{diagnosis.verdict}')")
    expect(lines.nth(1)).to_contain_text("\n".join(diagnosis.lines()).replace(f"{ui.folder}/", ""))
    expect(lines.nth(2).get_by_role("link")).to_have_attribute("href", f"{ui.url}/reports/{whole}")
    assert lines.nth(1).get_by_text(diagnosis.verdict).bounding_box()["width"] > 200 and fits(page)

    printed = re.findall(r"View at (\S+)", (ui.folder / "serve.log").read_text())
    assert printed and all(link.startswith(f"{ui.url}/v2/runs/") for link in printed)
    page.goto(next(link for link in printed if whole in link))
    expect(page.get_by_role("tab", name="Subflow Runs")).to_be_visible()


def test_artifacts_keep_to_their_column_and_show_a_nested_tree_and_the_advice(ui, page, whole):
    for key in ("spend", "scores", "tree"):
        shown = open_artifact(page, ui, whole, key)
        page.wait_for_function(KEEPS_TO_ITS_COLUMN)
        assert fits(page), key
        assert shown.locator("img, a").count() == 0
        if key == "scores":
            expect(shown).to_contain_text(re.compile(r"agent is better.*What to do next\s*Ship it", re.DOTALL))
    expect(shown.locator("li li")).to_contain_text([HOSTILE])


def test_the_report_opens_from_its_artifact_and_cannot_reach_the_ui(ui, page, whole):
    open_artifact(page, ui, whole, "report").get_by_role("link", name="Open the full report").click()
    expect(page).to_have_url(f"{ui.url}/reports/{whole}")
    expect(page.get_by_text("The trained agent is better").first).to_be_visible()
    assert HOSTILE in page.locator("body").inner_text() and page.locator("img[src=x]").count() == 0
    expect(page.get_by_text(re.compile(r"Card #\d+")).first).to_be_attached()  # The page's script has run.
    expect(page.get_by_text("trinity export p/run").first).to_be_visible()
    assert page.evaluate("origin") == "null"


def test_a_report_needs_the_password_and_no_other_file_is_given_out(ui, whole):
    def status(path, auth=("", PASSWORD), **headers):
        return httpx2.get(f"{ui.url}/reports/{path}", auth=auth, headers=headers).status_code

    assert status(whole) == ui.api.get(f"{ui.url}/reports/{whole}").status_code == 200
    assert status(whole, None) == status(whole, ("", "wrong")) == status(whole, None, authorization="Basic ?") == 401
    assert status(whole, origin="http://other.example") == 403
    (ui.folder / "p/.trinity-serve/other.html").write_text("private")
    for path in ("", uuid.uuid4(), f"{whole}.html", "..%2Fother", "..%2Fprefect.db", f"{whole}%00"):
        assert status(path) == 404


def test_the_spend_and_the_card_move_within_one_training_turn(ui, page, training):
    lines, counts = newest_lines(page, ui, training.id), set()
    for _ in range(2):
        training.answer_one()
        calls = len(training.requests) - 1
        spent = re.escape(dollars(measure([ui.folder / "held/run"]).model_usage.monetary_cost)[:-1]) + r"\d"
        line = lines.filter(has_text=re.compile(rf"train \d/4, so far {calls} calls, {spent}"))
        expect(line).to_be_visible()
        counts.add(re.search(r"train (\d)/4", line.inner_text())[1])
        figure = re.search(spent, line.inner_text())[0]
        page.evaluate("scrollTo(0, 0)")
        expect(page.get_by_text(f"{figure} spent").locator("visible=true")).to_be_in_viewport(ratio=1)
    assert len(counts) == 1

    page.get_by_role("tab", name="Artifacts").click()
    cards = page.get_by_role("link").filter(has_text="PROGRESS")
    expect(cards.filter(has_text="explore")).to_contain_text(re.compile(r"█{16} 100%\s*5 of 5 done"))
    expect(cards.filter(has_text="train")).to_contain_text(re.compile(rf"░ \d+%\s*\d of 4 done\s*So far {calls} calls"))


def test_a_typed_name_is_kept_and_finish_beside_a_live_launch_says_to_cancel_it(ui, page, training):
    page.goto(deployment(ui, "run"))
    fill_in(page, name="Second-Try {out}", project="held", out="held/run")
    page.get_by_role("switch", name="finish").click()
    launched = submit(page)
    assert ending(ui.api, launched)["type"] == "FAILED"
    expect(newest_lines(page, ui, launched).first).to_contain_text("choose Cancel on its page, and then launch again")
    expect(page.get_by_title("Second-Try {out}")).to_be_visible()


def test_at_the_cap_the_advice_names_forms_and_no_commands(ui, page):
    write_project(ui.folder / "capped", ui.model.url, limits={"max_calls": 6})
    launched = launch(page, ui.url, "run", project="capped", out="capped/run")
    assert ending(ui.api, launched)["name"] == "Capped"
    lines = newest_lines(page, ui, launched)
    expect(lines.filter(has_text="ERROR").last).to_contain_text("Raise the cap and launch the same form to go on")
    assert not re.search("same command|`trinity |Ctrl-C", page.get_by_role("log").inner_text())


def test_submit_waits_for_a_database_that_is_being_written(ui, page):
    page.goto(deployment(ui, "metrics"))
    fill_in(page, run="nowhere")
    with contextlib.closing(sqlite3.connect(ui.folder / "p/.trinity-serve/prefect.db", timeout=60)) as writer:
        writer.execute("BEGIN IMMEDIATE")
        submit(page, meanwhile=lambda: (time.sleep(3), writer.rollback()))
    expect(page.get_by_text("scheduled to start now")).to_be_visible()


def test_twenty_forms_are_submitted_while_launches_run(ui, training):
    page, launched = ui.page, []
    page.goto(deployment(ui, "metrics"))
    # The toast of one form would cover the Submit button of the next.
    page.add_style_tag(content="[data-sonner-toast] { pointer-events: none !important }")
    for number in range(20):
        page.set_viewport_size((DESKTOP, PHONE)[number % 2])
        fill_in(page, name=f"form {number}", run="nowhere")
        launched.append(submit(page))
        expect(page.get_by_text(f"form {number} scheduled to start")).to_be_visible()
    assert page.get_by_text("Unknown error").count() == 0
    assert all("nowhere is not a run" in ending(ui.api, each)["message"] for each in launched)
    named = ui.api.post("/flow_runs/filter", json={"flow_runs": {"name": {"like_": "form "}}}).json()
    assert sorted(each["id"] for each in named) == sorted(launched)
    assert ui.api.get(f"/flow_runs/{training.id}").json()["state_type"] == "RUNNING"
