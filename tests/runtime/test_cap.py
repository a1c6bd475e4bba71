import json
import re

import pytest

from tests.support.projects import DRIVER, TASKS, Heard, rows, run, write_project
from tests.support.server import INPUT_TOKENS, OUTPUT_TOKENS, Raw, completion, follower
from trinity.config.loading import load_project
from trinity.core.errors import BadInput, LimitReached
from trinity.ledger.budget import Budget
from trinity.ledger.run import verified
from trinity.ledger.spending import Spend, SpendHistory
from trinity.reports.metrics import measure
from trinity.stages.pipeline.preflight import author_reservations

CALL_USD = (INPUT_TOKENS * 1 + OUTPUT_TOKENS * 5) / 1e6


def results(folder):
    return (folder / "route/test-results.json").read_text()


def test_a_run_stops_under_each_cap_on_calls_and_ends_the_same_having_paid_once(reference, server, tmp_path):
    for cap in (0, 7, 13, 60, 100):
        with pytest.raises(LimitReached, match="max_calls"):
            run(write_project(tmp_path / "p", server.url, limits={"max_calls": cap}), tmp_path / "run")
        assert len(server.requests) <= cap
    run(write_project(tmp_path / "p", server.url), tmp_path / "run")
    assert results(tmp_path / "run") == results(reference.run)
    assert sorted(map(json.dumps, server.requests)) == sorted(map(json.dumps, reference.requests))


@pytest.mark.parametrize("cap", [0.002, 0.004, 0.018])
def test_dollars_never_pass_the_cap_with_many_calls_in_flight(server, tmp_path, cap):
    with pytest.raises(LimitReached, match="max_usd"):
        run(write_project(tmp_path / "p", server.url, limits={"max_usd": cap}), tmp_path / "run")
    assert 0 < len(server.requests) * CALL_USD <= cap
    assert measure([tmp_path / "run"]).monetary_cost == pytest.approx(len(server.requests) * CALL_USD)


def billing(**usage):
    def policy(body):
        raise Raw(json.dumps(json.loads(completion(follower(body))) | {"usage": usage}))

    return policy


@pytest.mark.parametrize(
    "usage",
    [
        {"completion_tokens": 10, "total_tokens": 20_000},
        {"completion_tokens": 10, "completion_tokens_details": {"reasoning_tokens": 19_890}},
        {"completion_tokens": 19_900, "total_tokens": 20_000, "completion_tokens_details": {"reasoning_tokens": 9000}},
    ],
    ids=["reasoning in the total", "reasoning in the details", "past max_tokens"],
)
def test_a_server_that_bills_more_than_was_reserved_is_booked_in_full_and_held_to_the_cap(server, tmp_path, usage):
    server.policy, bill, heard = billing(prompt_tokens=100, **usage), (100 + 19_900 * 5) / 1e6, Heard()
    for cap in (0.5, 1):
        project = write_project(tmp_path / "p", server.url, limits={"max_usd": cap}, exploration={"episodes": 20})
        with pytest.raises(LimitReached, match="max_usd"):
            run(project, tmp_path / "run", progress=heard)
        metrics = measure([tmp_path / "run"])
        assert (
            cap / 2 < metrics.monetary_cost == pytest.approx(len(server.requests) * bill)
            and metrics.monetary_cost <= cap
        )
    [said] = heard.warnings
    assert "cost $0.0996" in said and said in metrics.warnings


def test_a_reservation_is_not_called_money_spent(server, tmp_path):
    server.policy = billing()
    with pytest.raises(LimitReached) as stop:
        run(write_project(tmp_path / "p", server.url, limits={"max_usd": 0.005}), tmp_path / "run")
    assert re.search(r"after \d calls\. A further \$0\.00\d\d is reserved for calls whose cost", str(stop.value))


def test_training_warns_and_leaves_enough_to_test_what_it_kept(reference, server, tmp_path):
    [(before_test,)] = rows(reference.run, "SELECT count(*) FROM calls WHERE stage <> 'route'")
    # Each of three tasks may need the router and both arms. The unseen one has its tryouts too.
    cap = before_test - 2 + 3 * (2 + 2 * 12) + 2 * 12
    project, heard = write_project(tmp_path / "p", server.url, limits={"max_calls": cap}), Heard()
    with pytest.raises(LimitReached, match="--finish"):
        run(project, tmp_path / "run", progress=heard)
    assert "max_calls is near" in heard.warnings[0] and not verified(tmp_path / "run")["train"].sealed
    trained = len(server.requests)

    metrics = measure([run(project, tmp_path / "run", finish=True)])
    assert len(server.requests) <= cap
    assert rows(tmp_path / "run", "SELECT count(*) FROM calls WHERE stage <> 'route'") == [(trained,)]
    assert metrics.overall.verdict == "better" and any("--finish" in warning for warning in metrics.warnings)
    assert metrics.runs[0].unhelped_tasks == []


def test_a_cap_in_dollars_alone_is_refused_for_a_model_with_no_price(project, server, tmp_path):
    file = project / "trinity.toml"
    text = file.read_text().replace(', "usd_per_mtok" = { "input" = 1, "output" = 5 }', "")
    file.write_text(text + "limits = { max_usd = 5 }\n")
    with pytest.raises(BadInput, match=r"cannot cap models.server"):
        run(project, tmp_path / "run")
    assert server.requests == []

    file.write_text(text)
    metrics = measure([run(project, tmp_path / "run", ["discover", "explore"])])
    assert (metrics.monetary_cost, metrics.accounting_complete) == (None, False)
    assert "price of m is unknown" in metrics.warnings[0]


def test_the_cap_covers_every_version_of_an_edited_run_and_each_call_once(server, tmp_path):
    def explore(prompt, cap, episodes=5):
        tables = {"agent": {"max_tokens": 20, "system_prompt": prompt}, "exploration": {"episodes": episodes}}
        run(write_project(tmp_path / "p", server.url, limits={"max_calls": cap}, **tables), tmp_path / "run")

    for prompt, cap, episodes in [
        ("One.", 12, 5),
        ("Two.", 12, 5),
        ("Three.", 12, 5),
        ("One.", 15, 6),
        ("One.", 17, 7),
    ]:
        with pytest.raises(LimitReached, match="max_calls") as stop:
            explore(prompt, cap, episodes)
        assert len(server.requests) <= cap and f"after {len(server.requests)} calls" in str(stop.value)


def test_dollars_that_were_paid_before_an_edit_stay_under_the_cap(server, tmp_path):
    for prompt in ("One.", "Two.", "Three."):
        agent = {"max_tokens": 20, "system_prompt": prompt}
        with pytest.raises(LimitReached, match="max_usd") as stop:
            run(write_project(tmp_path / "p", server.url, limits={"max_usd": 0.003}, agent=agent), tmp_path / "run")
    assert len(server.requests) * CALL_USD <= 0.003
    assert f"after {len(server.requests)} calls and ${len(server.requests) * CALL_USD:.4f}" in str(stop.value)


def test_a_search_that_plans_by_the_cap_pays_nothing_after_an_edit_that_changes_no_request(server, tmp_path):
    def again(comment):
        tables = {"limits": {"max_calls": 90}, "training": {"world_attempts": 0}, "tasks": TASKS[:1]}
        project = write_project(tmp_path / "p", server.url, driver=DRIVER + comment, **tables)
        return results(run(project, tmp_path / "run")), len(server.requests)

    first = again("")
    assert first[1] > 45 and again("# One.\n") == first == again("# Two.\n")


def test_the_default_cap_holds_a_call_of_the_default_author_and_does_not_widen_a_search(tmp_path):
    project = write_project(tmp_path / "p", "", models={"m": {"model": "anthropic:claude-opus-5-6"}}, authoring={})
    loaded, _ = load_project(project)
    assert 0 < 10 * author_reservations(loaded)["m"].usd < loaded.limits.usd_cap == 10
    history = SpendHistory(used=Spend(calls=5, usd=0.01), paid=Spend(calls=5, usd=0.01))
    assert Budget(loaded.limits, history, Heard(), priced=True).headroom() is None
