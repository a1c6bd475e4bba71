"""The rules of the diagnosis, against facts that are written by hand."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from trinity.config.project import Project
from trinity.harness.agent import Decision
from trinity.harness.module import BARE, Harness
from trinity.ledger.records import Stop
from trinity.ledger.records.episodes import Step, StoredObservation
from trinity.ledger.records.results import Pair, Results, TaskResult
from trinity.ledger.records.training import BUDGET_SPENT, SearchSummary, Training
from trinity.ledger.scores import main_comparison, task_scores
from trinity.reports.diagnosis import diagnosis_from
from trinity.reports.facts import RunFacts, TaskOutcomes
from trinity.reports.metrics import RunMetrics
from trinity.reports.training import DeliveredHarness, GatedChange, RacedCandidate, SearchFigures
from trinity.reports.usage import Totals, UsageTotals

RACED = RacedCandidate.model_construct(summary="Be `polite`.", problem=None, episodes=8, lead=0.01, error=0.1)
CRASHED = RacedCandidate.model_construct(problem="NameError: re", lead=None)
ANSWER = Step.model_construct(
    observation=StoredObservation(text="2 + 2?", images=(), data=None),
    decision=Decision.model_construct(action=4),
    feedback=None,
)


def project(**tables):
    model = {"provider": "openai", "model": "m", "base_url": "http://127.0.0.1:1"}
    task = {"id": "sums", "driver": "./driver.py"} | tables.pop("task", {})
    return Project.model_validate({"models": {"server": model}, "tasks": [task], **tables})


def facts(better=0, worse=0, *, cases=20, candidates=(RACED,), changes=(), ending=BUDGET_SPENT, **others):
    """A run of one task, whose harness made these numbers of test cases better and worse. With neither it is bare."""
    harness = Harness(system_prompt="Add.") if better or worse else Harness()
    outcomes = [(False, True)] * better + [(True, False)] * worse + [(False, False)] * (cases - better - worse)
    pairs = [Pair(case=str(place), base=base, trained=trained) for place, (base, trained) in enumerate(outcomes)]
    played = BARE if harness.is_bare else "other"
    task = TaskResult(task="sums", cohort="train", harness="h", spoke={}, pairs=pairs, left_out=0, played=played)
    main = main_comparison(results := Results(tasks=[task]))
    search = SearchFigures.model_construct(
        candidates=[*candidates], deliveries=[DeliveredHarness.model_construct(ending=ending)]
    )
    metrics = RunMetrics.model_construct(
        overall=main.overall,
        scores=task_scores(results, main),
        baseline=BARE,
        search=None if changes else search,
        changes=[*changes],
    )
    summary = None if changes else SearchSummary(episodes=80, deliveries=())
    spent = Totals.model_construct(calls=100, monetary_cost=1.0)
    usual = RunFacts(
        folder=Path("run"),
        project=project(),
        stages=["discover", "explore", "analyse", "train", "route"],
        training=Training.model_construct(harnesses={"root": harness}, search=summary, finished_early=False),
        results=results,
        metrics=metrics,
        usage=UsageTotals.model_construct(by_stage={"train": spent, "route": spent}, by_role={}),
        outcomes=[TaskOutcomes("sums", 100, won=40)],
        reasons={},
        stop=None,
        next_stage=None,
        looked_at=0,
        lost_in_practice=10,
        supplies={"sums": "generated"},
        neighbour_accuracy={},
        sample=ANSWER,
    )
    return replace(usual, **others)


def untested(**others):
    return facts(training=None, results=Results(tasks=()), metrics=RunMetrics.model_construct(), **others)


def ended(won=0, **counts):
    return [TaskOutcomes("sums", 100, won, **counts)]


GATED = GatedChange.model_construct(module="adder", wins=2, losses=1, pairs=12)
FAILING = {"outcomes": ended(failed=60), "reasons": {"failed": "the driver failed in step: KeyError"}}


@pytest.mark.parametrize(
    ("given", "headline", "cause", "titles"),
    [
        (facts(12), "The trained agent is better", "kept `system prompt`. The harness made 12 test", ["Ship"]),
        (facts(12, looked_at=4), "The trained agent is better", "had used 4 of its cases", ["Test it on 20"]),
        (facts(0, 12), "The trained agent is worse", "no test case better and 12 worse", ["Keep", "Train again"]),
        (facts(0, 12, training=None), "The trained agent is worse", "12 worse", ["Keep", "Train on these"]),
        (facts(3), "The gain is not proven", "Chance alone", ["Test it on", "Search for longer"]),
        (facts(101, 100, cases=900), "The gain is too small to prove", "A proof takes", ["Search", "Use a stronger"]),
        (facts(1, 2), "The change shows no gain", "nothing here speaks for", ["Search", "Use a stronger"]),
        (facts(), "No change was kept", "`Be 'polite'.`, stood at +1 points", ["Search for longer", "Use a stronger"]),
        (facts(), "No change was kept", "Then the budget ran out", ["Search for longer", "Use a stronger"]),
        (facts(ending="nothing helps"), "No change was kept", "Nothing was clearly ahead", ["Use a stronger"]),
        (facts(candidates=[]), "No change was kept", "before the first change", ["Search", "Use a stronger"]),
        (facts(candidates=[CRASHED]), "No change was kept", "because `NameError: re`", ["Use a stronger", "Search"]),
        (facts(changes=[GATED]), "No change was kept", "`adder`, won 2 and lost 1", ["Search", "Use a stronger"]),
        (facts(lost_in_practice=0), "No change was kept", "lost no episode in practice", ["Train on harder cases"]),
        (facts(neighbour_accuracy={"sums": 0.9}), "No change was kept", "tried 1", ["Search", "Let it use your"]),
        (facts(**FAILING), "The driver fails", "60 of 100 episodes could not be scored", ["Fix the driver"]),
        (facts(outcomes=ended()), "The scorer passes no answer", "was `4`, to `2 + 2?`", ["Check", "Use a stronger"]),
        (facts(outcomes=ended(100)), "The scorer passes every answer", "All 100 episodes were won", ["Check"]),
        (
            facts(outcomes=ended(unanswered=90), reasons={"lost": "out of actions"}),
            *("The agent never finishes", "90 of 100 episodes ended with `out of actions`", ["Let it finish"]),
        ),
        (facts(outcomes=ended(lowest=0, highest=5)), "The scores are not counted", "from 0 to 5", ["Train on the"]),
        (untested(), "No sealed test yet", "still running", ["Let it go on", "Or test what it has"]),
        (untested(stop=Stop(text="No answer.")), "The run was halted", "`No answer.`", ["Fix the cause"]),
        (untested(stop=Stop(cause="cap", text="At 5.")), "The run stopped at its cap", "`At 5.`", ["Raise", "Or test"]),
        (untested(stop=Stop(cause="user")), "The run was stopped", "cancelled", ["Go on", "Or test what it has"]),
        (untested(next_stage="route"), "No sealed test yet", "before `route` are done", ["Go on with route"]),
        (
            untested(project=project(task={"driver": "dataset"}), **FAILING),
            *("The scorer fails", "because of `KeyError`", ["Fix the scorer"]),
        ),
    ],
)
def test_each_ending_has_its_headline_its_cause_and_its_steps(given, headline, cause, titles):
    found = diagnosis_from(given)
    assert found.headline == headline and cause in found.cause
    assert [step.title[: len(title)] for step, title in zip(found.steps, titles, strict=True)] == titles
    assert bool(found.caution) == (given.metrics.overall is not None and found.outcome != "better")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (facts(), "set `training.max_episodes = 160` and `seed = 1`. Then run `trinity run PROJECT --out run-2`."),
        (facts(changes=[GATED], project=project(training={"iterations": 3})), "`training.iterations = 6`"),
        (facts(candidates=[CRASHED]), "stronger model than `m` under `[models]`, and make it `roles.author`"),
        (facts(candidates=[CRASHED]), '`roles.actor = "server"`'),
        (facts(outcomes=ended(lowest=0, highest=5)), '`objective = "score"`, the task\'s `score_range = [0, 5]`'),
        (facts(outcomes=ended(100), supplies={"sums": "scarce"}), "Make `sums` generate many more distinct cases"),
        (facts(supplies={"sums": "listed"}), "Add 20 new cases with the key `split` set to `test`"),
        (
            facts(project=project(limits={"max_usd": 2, "max_calls": 300})),
            "`limits.max_usd = 8.0` and `limits.max_calls",
        ),
        (untested(), "Then run `trinity run PROJECT --out run`."),
    ],
)
def test_a_step_names_the_settings_that_it_needs(given, words):
    assert words in diagnosis_from(given).steps[0].how


def test_a_steps_price_scales_training_by_its_budget_and_the_test_by_its_arms():
    assert diagnosis_from(facts()).steps[0].price == "About $4.00, in 400 calls"
    assert diagnosis_from(facts(12, looked_at=4)).steps[0].price == "About $1.00, in 100 calls, with no training"


def test_a_form_is_offered_the_same_step_with_fields_and_no_command():
    in_terminal, in_form = (diagnosis_from(facts(3, folder=Path("a run")), each) for each in ("terminal", "form"))
    assert "`trinity evaluate 'a run' PROJECT --out 'a run-2'`" in in_terminal.steps[0].how
    assert "the `evaluate` form with `export = a run` and `out = a run-2`" in in_form.steps[0].how
    assert in_form.steps[0].price == in_terminal.steps[0].price
    assert "`--finish`" in diagnosis_from(untested()).steps[1].how
    assert not re.search("trinity |--", " ".join([*in_form.lines(), *diagnosis_from(untested(), "form").lines()]))


def test_a_second_run_is_told_to_export_beside_the_first():
    second = facts(12, folder=Path("run-2"))
    assert "--out export-2`" in diagnosis_from(second).steps[0].how
    assert 'export("export-2")' in diagnosis_from(second, "python").steps[0].how


def test_a_round_that_keeps_nothing_counts_no_change_and_asks_for_more_traffic():
    today = Harness(system_prompt="Add.")
    given = facts(
        candidates=[RACED.model_copy(update={"origin": "inherit"})],
        project=project(task={"driver": "traffic"}).with_given(baselines={"sums": today.as_json()}),
        supplies={"sums": "listed"},
        folder=Path("round-2"),
    )
    given.metrics.__dict__["baseline"], given.training.harnesses["root"] = "today", today
    found = diagnosis_from(given)
    assert found.cause.startswith("Training tried no change in 80 episodes. Nothing was clearly ahead")
    assert all("Record more traffic." in step.how and "split" not in step.how for step in found.steps)
