"""The report, in a real browser."""

import shutil

import pytest

from tests.support.author import ADDER, PICTURED, WORLD, Author, coding_project, in_turn, module, world
from tests.support.browser import CHROMIUM, browser_page
from tests.support.projects import TASKS, run, trinity
from tests.support.server import ModelServer

MARKUP = """</script><img src=x onerror="window.hit=1"><b id=hit>&amp; {{ 7 * 7 }}<!--"""

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    """Of a run in which everything that a user or a model writes holds markup."""
    folder = tmp_path_factory.mktemp("page")
    driver = PICTURED.replace('f"Card #{tag}"', f'{MARKUP!r} + f"Card #{{tag}}: {{text}}"')
    author = Author(
        capabilities=lambda _: {"capabilities": [{"name": "adding", "definition": MARKUP}]},
        trial=in_turn(world(WORLD.replace("action == state", "True")), world(f"{WORLD}# {MARKUP}", idea=MARKUP)),
        hook=in_turn(module(ADDER.replace("It is", "Its")), module(f"{ADDER}# {MARKUP}", description=MARKUP)),
    )
    tasks = [TASKS[0] | {"id": MARKUP}, TASKS[2]]
    with ModelServer(author) as server:
        evaluation = {"instances": 8, "arms": ["oracle"]}
        run(coding_project(folder / "p", server.url, driver=driver, tasks=tasks, evaluation=evaluation), folder / "run")
    assert trinity("metrics", folder / "run", "--html", folder / "report.html").returncode == 0
    shutil.rmtree(folder / "run")
    return folder / "report.html"


@pytest.fixture(scope="module")
def page(report):
    with browser_page() as page:
        page.trouble = []
        page.on("request", lambda request: page.trouble.append(request.url))
        page.on("console", lambda message: page.trouble.append(message.text))
        page.on("pageerror", page.trouble.append)
        page.goto(report.as_uri())
        yield page


def test_the_verdict_and_its_price_come_first(page):
    first = page.inner_text("header")
    assert page.inner_text("h1") == "The trained agent is better" and "+100 points" in first and "Price\n$0.0" in first
    assert page.locator("h2").all_inner_texts() == [
        *("Scores", "Capability tree", "Gain against spend", "Modules", "Worlds", "Episodes")
    ]


def test_markup_stays_text_and_nothing_is_fetched(page, report):
    for place in ("#run1-scores", "#run1-tree", "#run1-modules", "#run1-worlds", "select.task", ".sides"):
        assert MARKUP in page.text_content(place), place
    assert page.locator("#hit").count() == 0 and page.evaluate("window.hit") is None
    assert [each for each in page.trouble if not str(each).startswith("data:")] == [report.as_uri()]


def test_a_module_has_its_code_diff_evidence_and_gate_and_a_world_its_audits(page):
    assert "Its {int" in page.text_content(".diff .removed:not(:first-child)")
    modules = page.text_content("#run1-modules")
    assert all(text in modules for text in ("def run(", "fails its examples", "kept: 6 better", "What is"))
    assert page.text_content(".audits .worse").startswith("wrong route loses: the wrong route")
    assert "no leak" in page.locator(".audits .better").all_text_contents()


def test_the_viewer_steps_through_pairs_side_by_side_with_their_images(page):
    page.select_option("select.task", "big sums")
    page.click("text=Next")
    bare, trained = page.locator(".sides .card").all()
    assert page.inner_text("output") == "2 of 8" and bare.bounding_box()["y"] == trained.bounding_box()["y"]
    assert bare.locator(".seen").first.inner_text() == trained.locator(".seen").first.inner_text()
    assert (bare.locator(".note").count(), trained.locator(".note").count()) == (0, 1)
    assert trained.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 2
    page.select_option("select.filter", label="only bare won")
    assert page.inner_text("output") == "No such case"


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
