"""The search over HTTP: SearXNG, and Anthropic's tool through the SDK."""

import pytest
from tenacity import wait_none

from tests.support.commands import trinity
from tests.support.projects import rows, run
from tests.support.researcher import DOCUMENTS, Researcher, search_project, web_page
from tests.support.server import ModelServer
from tests.support.web_search import query_of, result, turn, use
from trinity.core.errors import LimitReached, TrinityError
from trinity.reports.metrics import measure

SEARCH = ["discover"]


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("trinity.stages.discover.sources.WAIT", wait_none())


@pytest.fixture
def pages(site, server):
    server.policy = Researcher()
    return {area: site.serve(f"/{area}", web_page(area), "text/html") for area in DOCUMENTS}


def found(out):
    figures = measure([out]).runs[0].discovery
    return figures.tasks_found, figures.quotes_verified, figures.tasks_runnable


def test_the_commands_go_from_a_searxng_search_to_metrics(site, server, pages, tmp_path):
    site.search_with(lambda query: [pages.get(query, pages["sums"]) + "#top", site.url + "/gone"])
    project = search_project(tmp_path / "p", server.url, {"url": site.url, "allow_private": [site.host], "turns": 3})
    out = tmp_path / "run"
    assert "led to 1 documents" in trinity("discover", "connect-test", project).stdout
    stopped = trinity("discover", project, "--out", out)
    assert stopped.returncode == 3 and "/gone answered HTTP 404" in stopped.stderr
    assert "3 of 90 turns" in trinity("discover", "budget", project, "--out", out, "--turns", 90).stdout
    done = trinity("run", project, "--out", out)
    assert done.returncode == 0 and "5 tasks found (0 more rejected), 20 quotes verified" in done.stdout
    assert site.paths.count("/mazes") == 1


def test_a_searxng_outage_stops_the_run_and_leaves_no_hole(site, server, pages, tmp_path):
    project = search_project(tmp_path / "p", server.url, {"url": site.url, "allow_private": [site.host]})
    for status, message in ((403, "search.formats"), (503, "does not work.*503")):
        site.pages["/search"] = status, {}, b"no"
        with pytest.raises(TrinityError, match=message):
            run(project, tmp_path / "run", SEARCH)
    site.search_with(lambda query: [pages[query]])
    assert found(run(project, tmp_path / "run", SEARCH)) == (5, 20, 3)


def anthropic_project(tmp_path, site, server, searcher, **discover):
    price = {"usd_per_mtok": {"input": 0, "output": 0}}
    models = {
        "mine": {"provider": "openai", "model": "m", "base_url": server.url} | price,
        "web": {"provider": "anthropic", "model": "w", "base_url": searcher.url} | price,
    }
    settings = {"search": "anthropic", "allow_private": [site.host]} | discover
    return search_project(tmp_path / "p", "", settings, models=models, roles={"actor": "mine", "searcher": "web"})


def test_anthropics_search_goes_through_a_pause_and_an_error_and_is_billed(site, server, pages, tmp_path):
    errors = ["too_many_requests", "unavailable"]

    def search(body):
        assert body["tools"] == [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]
        if (query := query_of(body)) == "mazes":
            raise (
                turn(use(query), result(errors.pop()))
                if errors
                else turn(use(query), result([pages[query]]), searches=1)
            )
        if len(body["messages"]) == 1:
            raise turn(use(query), stop="pause_turn")
        assert body["messages"][1:] == [{"role": "assistant", "content": [use(query)]}]
        raise turn(result([pages[query]]), {"type": "text", "text": "done"}, searches=1)

    with ModelServer(search) as searcher:
        project, out = anthropic_project(tmp_path, site, server, searcher, searches=4), tmp_path / "run"
        with pytest.raises(LimitReached, match="4 searches"):
            run(project, out, SEARCH)
        run(anthropic_project(tmp_path, site, server, searcher, searches=5), out, SEARCH)
    metrics = measure([out])
    assert found(out) == (5, 20, 3)
    assert (len(searcher.requests), metrics.model_usage.by_role["searcher"].calls) == (5, 5)
    assert (metrics.model_usage.searches, metrics.monetary_cost) == (2, 0.02)


def test_a_query_that_finds_nothing_costs_only_itself(site, server, pages, tmp_path):
    turns = {
        "sums": [use("sums"), result([pages["sums"]])],
        "empty": [use("empty"), result([])],
        "refused": [use("refused"), result("query_too_long")],
        "idle": [],
    }

    def search(body):
        raise turn(*turns[query_of(body)])

    plan = {"areas": [{"area": query, "queries": [query]} for query in turns]}
    server.policy = Researcher(lambda step, _, answer: plan if step == "areas" else answer)
    with ModelServer(search) as searcher:
        out = run(anthropic_project(tmp_path, site, server, searcher), tmp_path / "run", SEARCH)
    problems = [text for (text,) in rows(out, "SELECT payload->>'problem' FROM events WHERE kind = 'search'") if text]
    assert found(out) == (3, 12, 3) and len(searcher.requests) == 4
    assert sorted(problems) == ["the model did not search", "the web search tool said query_too_long"]
