"""A user upgrades, and repeats the command or the call that made a search. No request is paid for twice."""

import json
import runpy
from types import SimpleNamespace

import pytest

import trinity
from tests.support.projects import Heard, rows, run
from tests.support.reader import Reader, draft, move
from tests.support.shop_model import RULE, ShopModel
from trinity.ledger.run import verified
from trinity.ledger.spending import history_of_run
from trinity.reports.metrics import measure


@pytest.fixture(autouse=True)
def author_with_no_more_ideas(server):
    server.policy = Reader()


@pytest.fixture
def own(searched, server, monkeypatch):
    """The user's program, in its folder."""
    monkeypatch.chdir(searched.folder / "own")
    program = runpy.run_path("program.py")
    with ShopModel() as shop:
        yield SimpleNamespace(
            shop=shop, agent=program["agent"], optimize=lambda out: program["optimize"](out, shop.url, server.url)
        )


def assert_paid_once(folder, calls):
    """`calls` is what both releases sent. The stage that was stopped began again, and reused the old one's replies."""
    assert history_of_run(folder).paid.calls == calls
    assert (
        stopped := verified(folder / "earlier-1")["train"]
    ).begin.release != trinity.__version__ and not stopped.sealed
    assert rows(folder, "SELECT count(*) > 0 FROM calls WHERE reused AND role = 'actor'") == [(True,)]
    asked = """
        SELECT regexp_extract(payload->>'address', '(/trial=[^/]*)?/task=.*/case=[^/]*'), payload->>'request'
        FROM events WHERE stage = 'train' AND kind = 'call' AND (payload->>'reused') IS NULL
    """
    assert not set(rows(folder, asked)) & set(rows(folder / "earlier-1", asked))


@pytest.mark.parametrize(("project", "out"), [("search-project", "search-sealed"), ("edited-project", "search-edited")])
def test_a_sealed_search_is_not_played_again(searched, server, project, out):
    heads = [stage.head for stage in verified(searched.folder / out).values()]
    run(searched.folder / project, searched.folder / out)
    assert server.requests == [] and [stage.head for stage in verified(searched.folder / out).values()] == heads


def test_a_stopped_search_begins_again_and_reuses_identical_requests(searched, server):
    server.policy = Reader(move(modules=[draft()]))
    folder = run(searched.folder / "search-project", searched.folder / "search-stopped")
    assert measure([folder]).overall.verdict == "better"
    assert_paid_once(folder, searched.expected["calls of the stopped search"] + len(server.requests))


def test_a_search_that_was_edited_before_is_edited_again_and_explores_for_free(searched, server):
    server.policy = Reader(move(modules=[draft()]))
    with (searched.folder / "edited-project/driver.py").open("a") as driver:
        driver.write("# Another comment.\n")
    folder = run(searched.folder / "edited-project", searched.folder / "search-edited")
    assert rows(folder, "SELECT DISTINCT reused FROM calls WHERE stage = 'explore'") == [(True,)]
    assert measure([folder]).overall.verdict == "better"
    assert all(measure([folder / copy]).overall.verdict == "better" for copy in ("earlier-1", "earlier-2"))


def test_a_stored_look_at_the_test_is_remembered_and_only_another_set_up_is_a_second_look(searched):
    project, same, other = searched.folder / "search-project", Heard(), Heard()
    earlier = {"source": searched.folder / "search-sealed"}
    looks = (project / "test-looks.jsonl").read_text()
    run(project, searched.folder / "same", ["route"], same, **earlier)
    assert same.warnings == [] and (project / "test-looks.jsonl").read_text() == looks
    run(project, searched.folder / "other", progress=other)
    assert any("looked at before" in text for text in other.warnings)


def test_the_call_that_sealed_a_run_gives_its_result_again_for_free(searched, server, own):
    result = own.optimize("sealed")
    *figures, interval, verdict = searched.expected["own result"]
    assert [result.base, result.trained, result.gain, *result.interval] == pytest.approx([*figures, *interval])
    assert result.verdict == verdict and own.shop.requests == server.requests == []
    assert (result.export("again") / "export.json").is_file()


def test_the_call_that_stopped_at_its_cap_goes_on(searched, server, own):
    server.policy = Reader(move(prompt_edits=[{"old": "things.", "new": f"things. {RULE}"}]))
    result = own.optimize("stopped")
    assert result.verdict == "better"
    held = searched.expected["calls of the stopped agent"]
    assert_paid_once(result.run, held + len(own.shop.requests) + len(server.requests))


@pytest.mark.parametrize("export", ["export", "export-with-examples"])
def test_an_agents_export_sends_the_same_requests(searched, own, export):
    then = searched.expected[f"own/{export}"]
    replies = iter([[("price", {"item": "item500"}), ("price", {"item": "item1"})], then["output"]])
    own.shop.policy = lambda _: next(replies)
    with trinity.load(export, model=own.shop.table()) as trained, trained.serve() as llm:
        assert own.agent({"question": "What do item500 and item1 cost?"}, llm) == then["output"]
    assert own.shop.requests == then["requests"]
    assert ("Similar cases" in json.dumps(own.shop.requests[0])) == (export == "export-with-examples")
