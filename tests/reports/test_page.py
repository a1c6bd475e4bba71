"""The report, in a real browser, at the width of a desktop and of a phone."""

import functools
import re
import shutil
from pathlib import Path
from statistics import linear_regression
from types import SimpleNamespace

import pytest

from tests.support import endings
from tests.support.author import ADDER, PICTURED, WORLD, Author, coding_project, in_turn, module, world
from tests.support.browser import CHROMIUM, DESKTOP, PHONE, browser_page
from tests.support.projects import IN_TURN, SEQUENTIAL, TASKS, rows, run, trinity
from tests.support.reader import Reader, draft, move
from tests.support.recordings import record_trial
from tests.support.server import ModelServer
from tests.support.shop_model import RULE
from trinity.ledger.records.discovery import Claim, LibraryTask, SourceQuote, WrittenCode
from trinity.reports.diagnosis import diagnose
from trinity.reports.metrics import measure, metrics_of
from trinity.reports.page import live_page_of, page_of
from trinity.reports.verified import verified_runs
from trinity.stages.train.proposers.author import MOST_TURNS

MARKUP = """</script><img src=x onerror="window.hit=1"><b id=hit>&amp; {{ 7 * 7 }}<!--"""
WHY = f"It forgets the fee. {MARKUP}"
REMINDER = "def run(inputs, carry):\n" + "    # Padding.\n" * 58 + "    return 'Mind the unit.', None"
#: The fee mends the first, breaks the second, and matters to neither of the others.
KINDS = {
    "made better": (endings.case, 9),
    "made worse": (lambda number: endings.case(number, 0), 1),
    "still lost": (lambda number: endings.case(number, 1), 2),
    "always won": (lambda number: endings.sometimes_a_gift(5 * number), 3),
}

pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")


def gated_run(folder):
    """Two tasks, a world and a gate. Everything that a user or a model writes holds markup."""
    driver = PICTURED.replace('f"Card #{tag}"', f'{MARKUP!r} + f"Card #{{tag}}: {{text}}"')
    author = Author(
        capabilities=lambda _: {"capabilities": [{"name": "adding", "definition": MARKUP}]},
        objections=lambda _: {"objections": [f"Too wide. {MARKUP}"]},
        trial=in_turn(world(WORLD.replace("action == state", "True")), world(f"{WORLD}# {MARKUP}", idea=MARKUP)),
        hook=in_turn(module(ADDER.replace("It is", "Its")), module(f"{ADDER}# {MARKUP}", description=MARKUP)),
    )
    tables = {"evaluation": {"instances": 8, "arms": ["oracle"]}, "authoring": {"review_rounds": 1}}
    with ModelServer(author) as server:
        tasks = [TASKS[0] | {"id": MARKUP}, TASKS[2]]
        return run(
            coding_project(folder / "p", server.url, driver=driver, tasks=tasks, training=SEQUENTIAL, **tables),
            folder / "run",
        )


def searched_run(folder):
    """An agent with a tool. One candidate is rejected, and two build on each other."""
    author = Reader(
        *[move(summary="Crashes.", modules=[draft("def run(inputs, carry):\n    return 1 / 0")])] * MOST_TURNS,
        move(summary=WHY, prompt_edits=[{"old": "Use the tool.", "new": f"Use the tool. {RULE}"}]),
        move(
            base="2",
            summary="It should know the unit.",
            tool_descriptions=[{"name": "price", "description": "A price in euros."}],
            modules=[draft(REMINDER, id="reminder")],
        ),
    )
    cases = [
        make(20 * place + number + 2) | {"split": "test"}
        for place, (make, count) in enumerate(KINDS.values())
        for number in range(count)
    ]
    cases += [endings.case(100 + number, 7 if number % 4 else 1, split="train") for number in range(24)]
    with ModelServer(author) as server:
        table = {"provider": "openai", "model": "a", "base_url": server.url, "usd_per_mtok": {"input": 1, "output": 1}}
        training = IN_TURN | {"max_proposals": 3, "token_price": 0}
        settings = {"task": {"split": "split"}, "training": training}
        arguments = {"propose": None, "author": table, "max_episodes": 60, "settings": settings}
        return endings.Call(cases, arguments=arguments).make(folder).run


def stored_run(archive, name=""):
    def unpack(folder):
        shutil.unpack_archive(Path(__file__).parents[2] / archive, folder / "stored", filter="data")
        return folder / "stored" / name

    return unpack


def live_trial(folder):
    record_trial(folder / "traffic", {"old": 0.2, "new": 0.9}, usd=0.003)
    return folder / "traffic"


#: The pages of a comparison and of a cost run are tested beside their runs, in test_compare.py and test_cost.py.
MAKERS = {
    "gated": gated_run,
    "searched": searched_run,
    "branched": stored_run("examples/strong-author/run.tar.xz"),
    "team": stored_run("tests/released/0.2.0.tar.xz", "teams"),
    "live trial": live_trial,
}


@pytest.fixture(scope="module")
def reports(tmp_path_factory, ended):
    """Gives a run's folder and its page by name."""

    @functools.cache
    def report(name):
        folder = tmp_path_factory.mktemp("page")
        out = MAKERS[name](folder) if name in MAKERS else ended(name).run
        (folder / "report.html").write_text(live_page_of(out) if name == "live trial" else page_of([out]), "utf-8")
        return out, folder / "report.html"

    # Playwright's event loop and a run's cannot share the thread, so the runs come first.
    for name in (*MAKERS, *endings.CALLS):
        report(name)
    return report


@pytest.fixture(scope="module")
def tab(reports):
    with browser_page() as page:
        page.trouble = []
        page.on("request", lambda request: page.trouble.append(request.url))
        page.on("console", lambda message: page.trouble.append(message.text))
        page.on("pageerror", page.trouble.append)
        yield page


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def show(request, tab, reports):
    """Opens a report. Afterwards it must have fitted the window, fetched nothing and raised nothing."""

    def load(name):
        tab.goto("about:blank")
        tab.goto(reports(name)[1].as_uri())
        return tab

    tab.set_viewport_size(request.param)
    tab.trouble.clear()
    yield load
    assert tab.evaluate("document.documentElement.scrollWidth") == request.param["width"]
    assert [each for each in tab.trouble if not re.match(r"data:|file:.*/report\.html", str(each))] == []


def is_on_screen(page, selector):
    box, window = page.locator(selector).first.bounding_box(), page.viewport_size
    return (
        box["x"] >= 0
        and box["x"] + box["width"] <= window["width"]
        and 0 <= box["y"] <= window["height"] - box["height"]
    )


def follow(page, selector):
    """Click a link, and return what it leads to."""
    page.locator(selector).first.click()
    target = page.locator(":target")
    assert 0 <= target.bounding_box()["y"] < page.viewport_size["height"]
    return target


def open_cases(page, selector):
    """Click a link into the viewer, and return the viewer."""
    page.locator(selector).first.click()
    page.wait_for_function("() => history.state?.visited")
    assert is_on_screen(page, ".viewer h2")
    return page.locator(".viewer")


def groups(page):
    return [tuple(text.split("\n")) for text in page.locator(".groups button").all_inner_texts()]


def test_the_first_screen_has_a_title_the_verdict_the_gain_and_the_cost(show):
    page = show("searched")
    assert page.title() == "Your agent, with m: The trained agent is better | Trinity report"
    assert all(is_on_screen(page, each) for each in (".eyebrow", "h1", ".gain", ".cost", ".episode", ".steps li"))
    assert "+53 points" in page.inner_text(".gain") and re.search(r"\$0\.0\d+\s+in \d+ calls", page.inner_text(".cost"))
    assert page.locator("h2").all_inner_texts() == [
        *("What changed", "Scores", "Test cases", "Training", "Capability tree", "Spend")
    ]


@pytest.mark.parametrize(
    ("name", "headline", "cause", "step"),
    [
        ("no change", "No change was kept", "Nothing was clearly ahead of the bare agent", "max_episodes=100"),
        ("unproven", "The gain is not proven", "Chance alone could do that", "Add 40 new cases"),
        ("harm", "The trained agent is worse", "no test case better and 12 worse", "Do not ship"),
        ("raising scorer", "The scorer fails", "KeyError: 'expected'", "fix the scorer"),
    ],
)
def test_without_a_gain_the_first_screen_names_the_cause_and_a_step(show, reports, name, headline, cause, step):
    page = show(name)
    assert (
        page.inner_text("h1") == headline
        and cause in page.inner_text(".cause")
        and step in page.inner_text(".steps li")
    )
    assert all(is_on_screen(page, each) for each in ("h1", ".cause", ".steps li", ".steps .price"))
    # These are the words that test_steps.py follows.
    with verified_runs([folder := reports(name)[0]]) as [source]:
        steps = diagnose(source, metrics_of([source])).steps
    for each, shown in zip(steps, page.locator(".steps li").all_inner_texts(), strict=True):
        assert each.how.replace("`", "").replace(f"{folder.parent}/", "") in shown


def test_one_agent_is_not_compared_with_itself(show):
    page = show("no change")
    assert not re.search(r"-\d+ to \+\d+", page.inner_text("main")) and "unchanged" in page.inner_text(".scores")
    assert page.locator(".sides .card").count() == 1 and page.locator(".change").count() == 0


def test_what_changed_is_a_diff_of_prompt_tool_and_module_each_with_its_reason(show):
    prompt, tool, reminder = show("searched").locator(".change").all()
    assert prompt.locator(".diff span").all_inner_texts() == [
        "You sell things.",
        "Use the tool.",
        f"Use the tool. {RULE}",
    ]
    assert prompt.locator(".added mark").inner_text().strip() == RULE and WHY in prompt.locator(".why").inner_text()
    assert [tool.locator(each).inner_text() for each in (".removed", ".added")] == ["A price.", "A price in euros."]
    assert "Mind the unit." in reminder.locator(".code").inner_text()
    assert all("It should know the unit." in each.locator(".why").inner_text() for each in (tool, reminder))


def test_module_node_world_and_cases_lead_to_one_another(show):
    page = show("gated")
    assert "adding" in follow(page, ".change a.node").inner_text()
    assert "trained in" in follow(page, ":target a.world").inner_text()
    assert "New module adder" in follow(page, ":target a.module").inner_text()
    assert open_cases(page, "text=The cases in which it spoke").locator("[name=module]").input_value() == "adder"
    assert "New module adder" in follow(page, ".viewer .note a").inner_text()
    assert open_cases(page, ":target a.chip:text('big sums')").locator("output").inner_text() == "1 of 8"


def test_cases_are_filtered_by_what_became_of_them_and_found_by_id(show, reports):
    page = show("searched")
    for name, (_, count) in KINDS.items():
        page.select_option("[name=show]", label=f"{name} ({count})")
        assert page.inner_text("output") == f"1 of {count}" and {*page.locator(".cases .tag").all_inner_texts()} == {
            name
        }
    [(case,)] = rows(
        reports("searched")[0], "SELECT DISTINCT case_id FROM episodes WHERE contains(trajectory, 'item22 ')"
    )
    page.goto(f"{page.url.partition('#')[0]}#run1-case-{case}")
    page.wait_for_selector(f".case :text('{case}')")
    assert case in page.inner_text(".cases") and page.locator(".viewer h3").all_inner_texts() == [
        "Bare won",
        "Trained lost",
    ]
    page.fill("[name=find]", "no such words")
    assert page.inner_text("output") == "No such case"
    assert open_cases(show("harm"), ".cause a").locator("[name=show]").input_value() == "worse"


def test_all_tasks_are_stepped_through_with_their_images(show):
    page = show("gated")
    assert page.inner_text("output") == "1 of 16"
    page.select_option("[name=task]", "big sums")
    page.click(".pager .next")
    bare, trained = page.locator(".viewer .card").all()
    assert page.inner_text("output") == "2 of 8"
    assert (bare.bounding_box()["y"] == trained.bounding_box()["y"]) == (page.viewport_size == DESKTOP)
    assert bare.locator(".environment").first.inner_text() == trained.locator(".environment").first.inner_text()
    assert (bare.locator(".note").count(), trained.locator(".note").count()) == (0, 1)
    assert trained.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)") == 2


def test_a_conversation_is_drawn_turn_by_turn(show):
    page = show("searched")
    page.fill("[name=find]", '"item3" cost?')
    bare, trained = page.locator(".viewer .card").all()
    assert bare.locator(".turn:not(.system) .said").all_inner_texts()[:6] == [
        *(
            "What do item3 and item1 cost?",
            'price({"item":"item3"})',
            "costs 9",
            'price({"item":"item1"})',
            "costs 3",
            "12",
        )
    ]
    assert bare.locator(".turn small").all_inner_texts()[:3] == ["User", "Agent calls a tool", "Tool result"]
    assert (
        bare.locator(".agent .said").bounding_box()["x"] > bare.locator(".tool .said").first.bounding_box()["x"] + 150
    )
    assert [RULE in each.locator(".system").text_content() for each in (bare, trained)] == [False, True]


def test_the_search_is_drawn_over_spend_with_its_descent_and_can_be_read(show):
    page = show("searched")
    dots = [each.bounding_box() for each in page.locator("a.dot circle").all()]
    # The last two each lack one part of the third.
    assert len(dots) == 5 and dots[0]["x"] < dots[1]["x"] < dots[2]["x"] and dots[1]["y"] < dots[0]["y"]
    second, third = (page.locator(".descent").nth(place) for place in (1, 2))
    assert [third.get_attribute(f"{axis}1") for axis in "xy"] == [second.get_attribute(f"{axis}2") for axis in "xy"]
    labels = [each.bounding_box() for each in page.locator(".chart text").all()]
    assert all(box["height"] >= 12 and 0 <= box["x"] <= page.viewport_size["width"] - box["width"] for box in labels)
    assert "dollars spent" in page.text_content(".chart")
    assert "ZeroDivisionError" in follow(page, "a.dot.rejected text").inner_text()


def test_a_dot_stands_at_the_searchs_last_estimate(show, reports):
    page, folder = show("searched"), reports("searched")[0]
    ticks = page.locator(".chart text[text-anchor=end]").all()
    axis = linear_regression(
        [float(each.get_attribute("y").rstrip("%")) for each in ticks], [int(each.text_content()) for each in ticks]
    )
    heights = [float(each.get_attribute("cy").rstrip("%")) for each in page.locator("a.dot.kept circle").all()]
    drawn = [(axis.slope * height + axis.intercept) / 100 for height in heights]
    _, first, second, *_ = measure([folder]).runs[0].search.candidates
    assert drawn == pytest.approx([first.gain, second.gain], abs=0.001)
    # The first one raced the bare agent, and its child's episodes have moved its estimate since.
    assert first.rival == 0 and abs(first.gain - first.lead) > 0.005


def test_an_episodes_cost_and_latency_are_given_before_and_after(show):
    page = show("searched")
    table = {row[0]: row[1:] for text in page.locator(".costs tr").all_inner_texts() if (row := text.split("\t"))}
    # Twelve of the fifteen cases take two calls, at $0.00015 each.
    assert table["dollars per 1,000"] == ["$0.27"] * 2 and table["calls"] == ["1.8"] * 2
    assert "tokens" not in table
    assert [bool(re.fullmatch(r"[\d.]+ s", each)) for each in table["latency"]] == [True, True]


def test_each_tasks_gain_and_verdict_and_each_stages_cost_need_no_sideways_scroll(show):
    page = show("gated")
    assert page.locator(".scores .tag:visible").count() == 5
    assert (
        page.locator(".scroll:visible").evaluate_all("all => all.map(box => box.scrollWidth - box.clientWidth)")
        == [0] * 4
    )


def test_a_warning_points_into_the_page_and_not_to_a_file(show, reports):
    page = show("gated")
    assert ".json" not in page.inner_text(".warnings") and "Too wide." in follow(page, ".warnings a").inner_text()
    assert str(reports("raising scorer")[0].parent) not in reports("raising scorer")[1].read_text()


def test_markup_stays_text(show):
    page = show("gated")
    for place in ("changes", "scores", "cases", "tree", "training", "worlds"):
        assert MARKUP in page.text_content(f"#run1-{place}"), place
    assert MARKUP in page.text_content(".sides") and "</script>" in page.title()
    assert page.locator("#hit").count() == 0 and page.evaluate("window.hit") is None
    assert show("searched").locator("#hit").count() == 0


def test_a_module_has_its_code_diff_evidence_and_gate_and_a_world_its_audits(show):
    page = show("gated")
    assert "Its {int" in page.text_content("#run1-training .removed")
    modules = page.text_content("#run1-training")
    assert all(text in modules for text in ("def run(", "fails its examples", "kept: 6 better", "What is"))
    assert page.text_content(".audits .worse").startswith("wrong route loses: the wrong route")
    assert "no leak" in page.locator(".audits .better").all_text_contents()


def test_a_long_module_has_numbered_lines_and_opens_to_its_whole_length(show):
    card = show("searched").locator("[data-name=reminder]")
    code, last = card.locator(".code"), card.locator(".code span").last
    assert code.text_content().strip() == REMINDER
    assert last.evaluate("line => getComputedStyle(line, '::after').content") == '"60"'
    assert code.evaluate("box => box.scrollHeight > 2 * box.clientHeight")
    card.get_by_text("All 60 lines").click()
    assert code.evaluate("box => box.scrollHeight == box.clientHeight")


def test_a_modules_own_time_stands_on_its_card_and_under_the_latency(show):
    page = show("searched")
    [taken] = re.findall(r"takes ((?:under )?[\d,]+ ms)", page.inner_text(".time"))
    assert page.inner_text("p.modules") == f"Of that latency, reminder takes {taken}."
    assert "no record" in show("branched").inner_text(".time")


def test_search_finds_any_word_that_a_case_shows(show):
    page = show("searched")
    # An answer, a tool's result, a module's note, words in another order, and the system prompt.
    for words, count in (("FREE", 3), ("costs", 12), ("unit", 15), ("free gift", 3), ("sell", 15)):
        page.fill("[name=find]", words)
        assert page.inner_text("output") == f"1 of {count}", words
    page.fill("[name=find]", '"answer":"133"')
    assert page.inner_text("output") == "1 of 1" and "item42" not in page.inner_text(".cases")


def test_losses_are_grouped_by_failure_mode_and_by_answer(show):
    page = show("searched")
    assert groups(page) == [("a new wrong answer", "3")]
    page.select_option("[name=by]", "right")
    assert sorted(groups(page)) == [("130", "1"), ("133", "1"), ("69", "1")]
    page.select_option("[name=by]", "given")
    assert sorted(groups(page)) == [("136", "1"), ("139", "1"), ("76", "1")]
    page.click(".groups [title='76']")
    assert page.inner_text("output") == "1 of 1" and "item22" in page.inner_text(".cases")
    page.click(".groups [title='76']")
    assert page.inner_text("output") == "1 of 15"
    assert [name for name, _ in groups(show("branched"))] == ["the action budget ran out"]


def test_opening_a_case_keeps_the_filter_and_back_or_a_reload_restores_both(show):
    def state():
        return page.input_value("[name=show]"), page.input_value("[name=find]"), page.inner_text("output")

    page = show("searched")
    page.select_option("[name=show]", "better")
    page.fill("[name=find]", "item1")
    page.locator(".cases button").nth(2).click()
    page.click(".case a")
    assert state() == ("better", "item1", "3 of 9")
    open_cases(page, ".scores a")
    assert state() == ("", "", "1 of 15")
    for place in ("3 of 9", "1 of 9"):
        page.go_back()
        page.wait_for_selector(f"output:text('{place}')")
        assert state() == ("better", "item1", place)
    page.reload()
    assert state() == ("better", "item1", "1 of 9")


def test_the_tree_is_a_picture_whose_nodes_lead_to_their_failures_and_what_they_inherited(show):
    page = show("branched")
    boxes = page.locator(".picture a")
    parent, child, other, twin = (each.bounding_box() for each in boxes.all())
    assert parent["y"] == child["y"] < other["y"] < twin["y"] and child["x"] > parent["x"] + parent["width"]
    colours = boxes.evaluate_all("all => all.map(box => getComputedStyle(box).backgroundColor)")
    assert colours[1] == colours[3] and len({*colours}) == 3
    assert boxes.evaluate_all("all => all.every(box => box.scrollHeight <= box.clientHeight)")
    node = follow(page, ".picture a >> nth=1")
    assert "Find the prime factorization of 256." in node.locator("q").inner_text()
    assert re.match(r"kept Its parent .* offered it exact_calculator", node.locator(".offered").inner_text())


def test_a_worlds_episodes_stand_beside_real_ones_with_their_pictures(show):
    page = show("gated")
    made, real = page.locator(".samples > .sides .card").all()[:2]
    assert [each.locator("h3").inner_text() for each in (made, real)] == [
        *("In this world lost", "A real case, before training lost")
    ]
    assert MARKUP in real.inner_text() and MARKUP not in made.inner_text()
    assert real.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 2


def test_the_router_gives_its_reason_with_the_picture_and_the_counts_that_it_saw(show, reports):
    with verified_runs([reports("gated")[0]]) as [source]:
        [seen] = (task.routing for task in source.results.tasks if task.task == "big sums")
    card = show("gated").locator("#run1-routing details").first
    assert f"Why: {seen.reason}" in card.inner_text() and MARKUP in card.locator("q").inner_text()
    counts = [f"{each.wins} of {each.episodes} on {each.task}" for offer in seen.offers for each in offer.records]
    assert counts and card.locator(".chip").all_text_contents() == counts
    assert card.locator("img").first.evaluate("image => image.decode().then(() => image.naturalWidth)") == 2


def test_an_older_run_shows_the_routers_choice_and_the_counts_that_it_had(show):
    card = show("branched").locator("#run1-routing details").first
    assert "unseen" in card.locator("summary").inner_text() and "did not record" in card.inner_text()
    assert re.search(r"chosen\s+\d+ of \d+ on ", card.inner_text())


def test_a_discovered_tasks_code_is_labelled_as_model_written_beside_its_evidence(show, reports, monkeypatch):
    quote = SourceQuote(text=f"Exact match. {MARKUP}", place="README.md", capture="", source="", start=0, end=1, page=2)
    written = WrittenCode(
        code={"scorer": f"# {MARKUP}"}, options={"answer": "gold"}, files={"rows.csv": ""}, cases=40, proof="It wins."
    )
    task = LibraryTask(
        **dict.fromkeys(("id", "name", "benchmark", "direction", "group"), "agent"),
        **{"audited": True, "cohort": "train", "status": "runnable", "written": written},
        claims={"success": Claim(text="The gold answer.", quote=quote)},
    )
    found = SimpleNamespace(library=SimpleNamespace(tasks=[task]))
    monkeypatch.setattr("trinity.reports.page.search_status_of", lambda _: found)
    page = show("harm")
    page.goto("about:blank")
    page.set_content(page_of([reports("harm")[0]]))
    section = follow(page, ".scores a.written")
    section.get_by_text("model-written options and scorer").click()
    assert section.locator("h4").all_inner_texts() == [
        *("Model-written options", "Model-written scorer, which runs in the sandbox")
    ]
    assert all(each in section.inner_text() for each in ("README.md, page 2", "It wins.", "40 cases from rows.csv"))
    assert section.inner_text().count(MARKUP) == 2 and page.locator("#hit").count() == 0


def test_a_teams_page_opens_with_its_gain_on_the_best_member(show):
    page = show("team")
    assert page.inner_text("h1.better").startswith("The coordinator is better than its best member")
    assert page.inner_text(".gain").split("\n")[:2] == ["Gain on adder", "+33 points"] and is_on_screen(page, ".gain")
    assert "majority vote" in follow(page, "nav :text('Teams')").inner_text()


def test_a_live_trials_page_opens_with_its_verdict_its_intervals_and_how_to_end_it(show):
    page = show("live trial")
    assert page.inner_text("h1.better") == "Trial at 50%: new is better than old"
    assert "+70.0" in page.inner_text("tbody tr") and is_on_screen(page, "tbody td:last-child")
    assert page.locator("p code").all_inner_texts() == ["trinity trial DIR promote", "trinity trial DIR withdraw"]


def test_the_command_writes_one_page_for_several_runs(tab, reports, tmp_path):
    copies = [shutil.copytree(reports(name)[0], tmp_path / name) for name in ("harm", "unproven")]
    assert trinity("metrics", *copies, "--html", tmp_path / "report.html").returncode == 0
    tab.goto((tmp_path / "report.html").as_uri())
    assert tab.locator("h1").all_inner_texts() == ["2 runs", "The trained agent is worse", "The gain is not proven"]
    assert tab.locator("output").all_inner_texts() == ["1 of 12"] * 2 and str(tmp_path) not in tab.content()
