"""The accounts: by every grouping, through failures, while a run is live, and as CSV."""

import csv
import io
import itertools
import json
import re
import shutil
import subprocess
import threading

import pytest

from tests.support.projects import TASKS, command, rows, run, trinity, write_project
from tests.support.server import INPUT_TOKENS, OUTPUT_TOKENS, Refusal, follower
from trinity.core.errors import LimitReached
from trinity.reports import words
from trinity.reports.metrics import measure, metrics_of
from trinity.reports.page.chart import _curve
from trinity.reports.spreadsheet import as_csv
from trinity.reports.usage import EpisodeCost, Totals, episode_costs
from trinity.reports.verified import verified_runs

EXPLORE = ["discover", "explore"]


def test_each_grouping_adds_up(reference):
    metrics = measure([reference.run])
    usage, episodes = metrics.model_usage, metrics.episodes
    for groups in (usage.by_role, usage.by_stage, usage.by_model):
        assert sum(each.input_tokens for each in groups.values()) == usage.input_tokens
    assert sum(each.calls for each in usage.by_node.values()) == usage.by_stage["train"].calls
    # Both candidates play 12 tryouts, which settle the choice, and 12 test cases.
    assert usage.by_task["big sums"].calls == episodes.by_task["big sums"].cost == 48
    assert sum(each.episodes for each in episodes.by_stage.values()) == episodes.episodes
    assert re.search(r"\nbig sums +\$0\.007\d +48 +0 +4800 ", trinity("metrics", reference.run, "--by", "task").stdout)


def test_a_shared_reply_counts_in_what_an_episode_costs_and_not_in_what_was_paid(server, tmp_path):
    # The calculator has nothing to say to a riddle, so both arms send the same requests.
    out = run(
        write_project(
            tmp_path / "p",
            server.url,
            tasks=[TASKS[0], TASKS[1] | {"cohort": "unseen"}],
            evaluation={"instances": 4, "arms": ["ablations"]},
        ),
        tmp_path / "run",
    )
    with verified_runs([out]) as [verified]:
        metrics, costs, charted = metrics_of([verified]), episode_costs(verified), _curve(verified, {})[-1]
    usage = metrics.model_usage
    assert rows(out, "SELECT count(*) > 0 FROM requests WHERE shared") == [(True,)]
    assert usage.calls == len(server.requests) and usage.monetary_cost == pytest.approx(usage.calls * 150 / 1e6)
    assert [(each.calls, each.usd) for each in costs] == [(1, pytest.approx(150 / 1e6))] * 2
    assert [arm.usd for arm in metrics.arms] == [pytest.approx(150 / 1e6)] * 3
    assert charted.calls == usage.calls - usage.by_stage["route"].calls
    assert charted.usd == pytest.approx(charted.calls * 150 / 1e6)


def test_a_cost_is_in_dollars_where_the_price_is_known_and_otherwise_in_tokens():
    spent = Totals.model_validate(dict.fromkeys(Totals.model_fields, 0) | {"calls": 1, "input_tokens": 1200})
    assert [words.cost(spent.model_copy(update={"monetary_cost": usd})) for usd in (2, None)] == [
        "$2.00",
        "1,200 tokens",
    ]
    figures = [words.episode_figures([EpisodeCost(1, 1200, usd, None)]) for usd in (0.002, None)]
    assert [next(iter(each.items())) for each in figures] == [("dollars per 1,000", ["$2.00"]), ("tokens", ["1,200"])]
    assert [len(each) for each in figures] == [3, 3]


def test_totals_equal_the_servers_tally_through_retries_429s_and_a_resume(server, tmp_path):
    numbers, served = itertools.count(), []

    def policy(body):
        if (number := next(numbers)) % 6 in (1, 4):
            raise Refusal(429, retry_after="0") if number % 6 == 1 else Refusal(503, retry_after="0")
        served.append(body)
        return follower(body)

    server.policy = policy
    with pytest.raises(LimitReached):
        run(write_project(tmp_path / "p", server.url, limits={"max_calls": 6}), tmp_path / "run", EXPLORE)
    metrics = measure([run(write_project(tmp_path / "p", server.url), tmp_path / "run", EXPLORE)])
    usage = metrics.model_usage
    assert (usage.calls, usage.refused_calls) == (len(server.requests), len(server.requests) - len(served))
    assert (usage.input_tokens, usage.output_tokens) == (len(served) * INPUT_TOKENS, len(served) * OUTPUT_TOKENS)
    assert metrics.monetary_cost == pytest.approx(len(served) * 150 / 1e6)
    assert metrics.accounting_complete and usage.refused_calls > 3


def test_a_live_run_reports_and_after_a_kill_its_unknown_calls_bound_the_difference(server, tmp_path):
    numbers, held, release = itertools.count(1), threading.Semaphore(0), threading.Event()

    def policy(body):
        if next(numbers) > 6 and not release.is_set():
            held.release()
            release.wait(120)
        return follower(body)

    server.policy = policy
    project = write_project(tmp_path / "p", server.url, limits={"concurrency": 2})
    with subprocess.Popen(command("explore", project, "--out", tmp_path / "run")) as process:
        try:
            assert held.acquire(timeout=120) and held.acquire(timeout=120)
            live = json.loads(trinity("metrics", tmp_path / "run", "--json").stdout)
            queried = trinity("sql", tmp_path / "run", "SELECT count(*) AS n FROM calls", "--json")
            paged = trinity("metrics", tmp_path / "run", "--html", tmp_path / "live.html")
        finally:
            process.kill()
            release.set()
    assert (live["modelUsage"]["calls"], live["modelUsage"]["unknownCalls"], live["accountingComplete"]) == (
        8,
        2,
        False,
    )
    assert "Its explore stage is not sealed" in live["warnings"][-1] and json.loads(queried.stdout) == [{"n": 8}]
    assert paged.returncode == 0 and "No sealed test yet" in (tmp_path / "live.html").read_text()

    metrics = measure([run(project, tmp_path / "run", EXPLORE)])
    usage, billed = metrics.model_usage, len(server.requests) * 150 / 1e6
    assert (usage.calls, usage.unknown_calls) == (len(server.requests), 2)
    assert metrics.monetary_cost < billed <= metrics.monetary_cost + usage.unknown_cost_bound
    assert (
        f"The tokens of 2 calls were not counted, and are left out. ${usage.unknown_cost_bound:.4f} was reserved"
        in metrics.warnings[0]
    )


def test_an_early_copy_of_a_run_is_not_counted_again(server, tmp_path):
    with pytest.raises(LimitReached):
        run(write_project(tmp_path / "p", server.url, limits={"max_calls": 4}), tmp_path / "run", EXPLORE)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    run(write_project(tmp_path / "p", server.url), tmp_path / "run", EXPLORE)
    assert (
        measure([tmp_path / "copy", tmp_path / "run", tmp_path / "run"]).model_usage.calls == len(server.requests) == 10
    )


def test_separate_runs_of_one_project_add_up(project, server, tmp_path):
    both = measure([run(project, tmp_path / name, ["discover", "explore"]) for name in "ab"])
    assert (both.model_usage.calls, both.episodes.episodes) == (len(server.requests), 20)


def test_csv_holds_the_same_figures_as_json(reference):
    table = list(csv.DictReader(io.StringIO(trinity("metrics", reference.run, "--csv").stdout)))
    found = {(row["table"], row["by"], row["key"], row["figure"]): row["value"] for row in table}
    metrics = measure([reference.run])
    assert found["summary", "", "", "accountingComplete"] == "true"
    assert int(found["modelUsage", "role", "actor", "inputTokens"]) == metrics.model_usage.by_role["actor"].input_tokens
    assert float(found["scores", "cohort", "unseen", "intervalLow"]) == metrics.cohorts["unseen"].interval[0]
    assert found["scores", "task", "sums", "verdict"] == "better"


def test_a_name_cannot_be_a_formula_in_a_spreadsheet(server, tmp_path):
    tasks = [TASKS[0] | {"id": '=HYPERLINK("x"), /1'}]
    folder = run(write_project(tmp_path / "p", server.url, tasks=tasks), tmp_path / "run", EXPLORE)
    keys = {row["key"] for row in csv.DictReader(io.StringIO(as_csv(measure([folder])))) if row["by"] == "task"}
    assert keys == {'\'=HYPERLINK("x"), /1'} and rows(folder, "SELECT DISTINCT task FROM calls") == [(tasks[0]["id"],)]


def test_doctors_estimate_brackets_what_the_run_took(reference, project):
    said = trinity("doctor", project).stdout.replace(",", "")
    low, high, cheap, dear = map(float, re.search(r"about (\d+) to (\d+) calls; \$(\S+) to \$(\S+)\.", said).groups())
    metrics = measure([reference.run])
    assert low <= metrics.model_usage.calls <= high and cheap <= metrics.monetary_cost <= dear
    assert "overall: 35 points" in said and "on one task: over 50 points" in said
