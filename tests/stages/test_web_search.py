"""The search over HTTP: SearXNG, and Anthropic's tool through the SDK."""

import json
import re

import pytest

from tests.support.projects import rows, run, trinity
from tests.support.researcher import DOCUMENTS, Researcher, search_project, web_page
from tests.support.server import ModelServer, Raw, events, stream
from trinity.core.errors import LimitReached, TrinityError
from trinity.reports.metrics import measure

SEARCH = ["discover"]


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("trinity.stages.discover.sources.WAITS", (0, 0))


@pytest.fixture
def pages(site, server):
    server.policy = Researcher()
    return {area: site.serve(f"/{area}", web_page(area), "text/html") for area in DOCUMENTS}


def found(out):
    figures = measure([out]).runs[0].discovery
    return figures.tasks_found, figures.quotes_verified, figures.tasks_runnable


def test_the_commands_go_from_a_searxng_search_to_metrics(site, server, pages, tmp_path, prefect):
    site.search_with(lambda query: [pages.get(query, pages["sums"]) + "#top", site.url + "/gone"])
    project = search_project(tmp_path / "p", server.url, {"url": site.url, "allow_private": [site.host], "turns": 3})
    out = tmp_path / "run"
    assert "led to 1 documents" in trinity("discover", "connect-test", project).stdout
    stopped = trinity("discover", project, "--out", out, env=prefect)
    assert stopped.returncode == 3 and "/gone answered HTTP 404" in stopped.stderr
    assert "3 of 90 turns" in trinity("discover", "budget", project, "--out", out, "--turns", 90).stdout
    done = trinity("run", project, "--out", out, env=prefect)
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


def turn(*blocks, stop="end_turn", searches=0):
    """As the Messages API streams it: a tool's input in pieces, and its result whole."""
    start, *_, ending, last = events("", stop)
    middle = []
    for index, block in enumerate(blocks):
        own = {"index": index}
        middle.append(
            {"type": "content_block_start", "content_block": block | ({"input": {}} if "input" in block else {})} | own
        )
        if "input" in block:
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
            middle.append({"type": "content_block_delta", "delta": delta} | own)
        middle.append({"type": "content_block_stop"} | own)
    ending["usage"]["server_tool_use"] = {"web_search_requests": searches, "web_fetch_requests": 0}
    return Raw(stream([start, *middle, ending, last]))


def use(query):
    return {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": query}}


def result(content):
    if isinstance(content, str):
        content = {"type": "web_search_tool_result_error", "error_code": content}
    else:
        content = [
            {"type": "web_search_result", "url": url, "title": "", "encrypted_content": "Zm9v"} for url in content
        ]
    return {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": content}


def anthropic_project(tmp_path, site, server, searcher, **discover):
    price = {"usd_per_mtok": {"input": 0, "output": 0}}
    models = {
        "mine": {"provider": "openai", "model": "m", "base_url": server.url} | price,
        "web": {"provider": "anthropic", "model": "w", "base_url": searcher.url} | price,
    }
    settings = {"search": "anthropic", "allow_private": [site.host]} | discover
    return search_project(tmp_path / "p", "", settings, models=models, roles={"actor": "mine", "searcher": "web"})


def query_of(body):
    return re.search('"(.*)"', body["messages"][0]["content"][0]["text"])[1]


def test_anthropics_search_goes_through_a_pause_and_an_error_to_metrics_and_is_billed(site, server, pages, tmp_path):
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
            run(project, out)
        run(anthropic_project(tmp_path, site, server, searcher, searches=5), out)
    metrics = measure([out])
    assert found(out) == (5, 20, 3) and len(metrics.scores) == 3
    assert (len(searcher.requests), metrics.model_usage.by_role["searcher"].calls) == (5, 5)
    assert (metrics.model_usage.searches, metrics.monetary_cost) == (2, 0.02)


@pytest.mark.parametrize(
    ("blocks", "said"),
    [
        ([use("q"), result([])], []),
        ([use("q"), result("query_too_long")], ["query_too_long"]),
        ([], ["did not search"]),
    ],
    ids=["empty", "refused", "idle"],
)
def test_a_query_that_finds_nothing_costs_only_itself(site, server, pages, tmp_path, blocks, said):
    def search(body):
        raise turn(use("sums"), result([pages["sums"]])) if query_of(body) == "sums" else turn(*blocks)

    with ModelServer(search) as searcher:
        out = run(anthropic_project(tmp_path, site, server, searcher), tmp_path / "run", SEARCH)
    problems = [text for (text,) in rows(out, "SELECT payload->>'problem' FROM events WHERE kind = 'search'") if text]
    assert found(out) == (3, 12, 3) and len(searcher.requests) == 2
    assert all(word in problem for word, problem in zip(said, problems, strict=True))
