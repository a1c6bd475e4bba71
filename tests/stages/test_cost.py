"""Training whose goal is cost: fitting on a profile, the choice on the gate cases, the verdict, and a whole run."""

import asyncio
import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pytest

import trinity
from tests.support.browser import DESKTOP, PHONE, browser_page
from tests.support.one_stage import in_stage
from tests.support.plain_agents import plain, post
from tests.support.projects import write_project
from tests.support.shop_model import ShopModel
from trinity.adapters.builtin.agent import OwnAgent
from trinity.adapters.playable import Case
from trinity.cli.doctor import print_margin
from trinity.core.errors import BadInput
from trinity.harness.cascade import ReplySummary
from trinity.harness.members import OWN
from trinity.ledger.records.discovery import Pools
from trinity.ledger.records.episodes import Exploration
from trinity.ledger.records.results import BARE_ARM, ROUTED, ArmResult, Pair, Results, TaskResult
from trinity.ledger.scores import main_comparison
from trinity.reports.page import page_of
from trinity.runtime.watchdog import Halted
from trinity.stages.cost.cascades import _THRESHOLDS, _cascade, _fit_rule, _Shape, _simulate, fit_cascades
from trinity.stages.cost.profile import PoolProfile
from trinity.stages.cost.stage import measure_members, train_for_cost

MARKUP = "<b id=hit>b"
PRICES = {"big": 10, "a": 1, MARKUP: 2, "huge": 20}


def tables(server):
    return {
        name: server.table(model=name, usd_per_mtok={"input": price, "output": price}) for name, price in PRICES.items()
    }


def answer(model, number):
    """Each cheap model has its own wrong answer to every fourth case."""
    return "yes" if model in ("big", "huge") or number % 4 else f"no {PRICES[model]}"


def number_in(body):
    return int(re.search(r"question (\d+)", json.dumps(body))[1])


def cases(count):
    return [{"q": f"question {number}", "answer": "yes"} for number in range(count)]


def fitted(answers, margin=0.02):
    """The cascades for members that gave these answers, of which "yes" is right."""
    prices = dict(zip(answers, (10, 1, 2), strict=False))
    profile = PoolProfile(
        cases=[],
        openings=[],
        scores={name: np.array([each == "yes" for each in own], float) for name, own in answers.items()},
        usd={name: np.full(len(own), prices[name]) for name, own in answers.items()},
        replies={name: [[ReplySummary(each, 3)] for each in own] for name, own in answers.items()},
    )
    context = SimpleNamespace(project=SimpleNamespace(training=SimpleNamespace(margin=margin)))
    return asyncio.run(fit_cascades(context, profile))


def test_a_fitted_cascade_takes_what_two_cheap_models_agree_on_and_otherwise_asks_todays():
    cascade, *_ = fitted({OWN: ["yes"] * 200, "a": ["yes", "yes", "nay", "yes"] * 50, "b": ["yes", "nix"] * 100})
    assert cascade.members == ("a", "b", OWN)
    assert cascade.decide([ReplySummary("yes", 3)] * 2) == (2, 1)
    assert cascade.decide([ReplySummary("nay", 3), ReplySummary("nix", 3)]) is None


@pytest.mark.parametrize("voters", [0, 1, 2])
def test_fitting_expects_the_score_and_the_cost_that_the_served_cascade_has(voters):
    chance, cheap, prices = random.Random(voters), ("a", "b", "c"), {"a": 1, "b": 2, "c": 4, OWN: 8}
    answers = {name: chance.choices(["yes", "no", "nay", None], [5, 2, 1, 1], k=60) for name in prices}
    replies = {name: [ReplySummary(each, chance.randrange(99)) for each in own] for name, own in answers.items()}
    profile = PoolProfile(
        cases=[],
        openings=[],
        scores={name: np.array([each == "yes" for each in own], float) for name, own in answers.items()},
        usd={name: np.full(60, price) for name, price in prices.items()},
        replies={name: [[each] for each in own] for name, own in replies.items()},
    )
    shape, rules = _Shape(cheap, voters, OWN), {cheap[:size]: _fit_rule(profile, cheap[:size]) for size in (1, 2, 3)}
    scores, usd = _simulate(profile, shape, rules)
    for row, threshold in enumerate(_THRESHOLDS):
        cascade = _cascade(shape, rules, threshold)
        for case in range(60):
            asked, taken = cascade.decide([replies[name][case] for name in cheap]) or (4, 3)
            assert scores[row, case] == profile.scores[cascade.members[taken]][case]
            assert usd[row, case] == sum(prices[name] for name in cascade.members[:asked])
    assert len(np.unique(usd)) == 4 - voters  # It stopped at each step that can stop.


@pytest.mark.parametrize(("count", "is_trusted"), [(100, False), (10_000, True)])
def test_a_loss_within_the_margin_is_accepted_only_if_noise_could_not_hide_a_larger_one(count, is_trusted):
    cascades = fitted({OWN: ["yes"] * count, "a": (["nay"] + ["yes"] * 49) * (count // 50)}, margin=0.03)
    assert bool(cascades) == is_trusted


def verdict(*, lost, usd, margin=0.02, looks=1, failed=0, base=True):
    pairs = [Pair(case=str(number), base=base, trained=number >= lost) for number in range(1000)]
    arms = (
        ArmResult(name=BARE_ARM, won={each.case: each.base for each in pairs}, tokens=None, usd=1),
        ArmResult(name=ROUTED, won={each.case: each.trained for each in pairs}, tokens=None, usd=usd),
    )
    task = TaskResult(
        task="t", cohort="train", harness="h", played="h", spoke={}, pairs=pairs, left_out=failed, arms=arms
    )
    return main_comparison(Results(tasks=(task,), margin=margin, looks=looks)).overall.verdict


def test_cheaper_takes_a_lower_cost_and_an_interval_within_the_margin():
    assert verdict(lost=0, usd=0.5) == verdict(lost=11, usd=0.5) == "cheaper"
    assert verdict(lost=0, usd=1) == verdict(lost=0, usd=None) == verdict(lost=0, usd=0.5, margin=None) == "unclear"
    assert verdict(lost=15, usd=0.5) == verdict(lost=11, usd=0.5, looks=10) == "worse"
    assert verdict(lost=0, usd=0.5, failed=20) == "unclear"
    assert verdict(lost=1000, usd=0.5, base=False) == "unclear", "a scorer that passes nothing proves no saving"


def in_cost_stage(folder, server, agent, work):
    """Return `await work(context, handoff, exploration)`, with 4 practice and 12 gate cases."""
    listed = [Case(id=each["q"], instance=each) for each in cases(16)]
    handoff = SimpleNamespace(pools={"t": Pools(practice=listed[:4], gate=listed[4:], test=())})

    async def run(context):
        context.environments.adopt(context.project.tasks[0], OwnAgent(agent, cases(16), None, None))
        return await work(context, handoff, Exploration(episodes=()))

    settings = {"models": tables(server), "roles": {"actor": "big"}, "training": {"goal": "cost"}}
    return in_stage(write_project(folder, server.url, tasks=[{"id": "t", "driver": "agent"}], **settings), run)


def test_with_several_calls_an_episode_the_finalists_are_judged_by_playing_them(tmp_path):
    """All models begin alike, so the first call shows nothing of who will be right."""

    def agent(case, llm):
        messages = [{"role": "user", "content": case["q"]}]
        plan = {"role": "assistant", "content": post(llm, messages)["content"]}
        return post(llm, [*messages, plan, {"role": "user", "content": "Go on."}])["content"]

    def model(body):
        return "Look" if len(body["messages"]) == 1 else answer(body["model"], number_in(body))

    with ShopModel(model) as server:
        training = in_cost_stage(tmp_path, server, agent, train_for_cost)
    choice = training.gate_choices["t"]
    today, chosen = choice.finalists[0], next(each for each in choice.finalists if each.name == choice.chosen)
    assert training.harnesses["t"].members == (MARKUP, "a")
    assert (chosen.score, chosen.usd / today.usd) == (1, pytest.approx((2 * 3 + 10 / 4) / 20))


def test_if_todays_model_scores_nothing_no_other_is_paid_for(tmp_path):
    with ShopModel(lambda body: "Well, yes indeed") as server:
        today, cheap, *_ = tables(server).values()
        with pytest.raises(Halted, match=r"scored nothing on the first.*The scorer is the likely cause"):
            trinity.optimize(plain, cases(20), model=today, models=cheap, goal="cost", out=tmp_path)
    assert {body["model"] for body in server.requests} == {"big"} and len(server.requests) <= 12


def test_the_author_is_given_each_members_record_and_price(tmp_path):
    with ShopModel(lambda body: answer(body["model"], number_in(body))) as server:
        records = in_cost_stage(tmp_path, server, plain, measure_members)["t"]
    assert [(each.name, each.score) for each in records] == [(OWN, 1), ("a", 0.75), (MARKUP, 0.75), ("huge", 1)]
    assert [each.usd for each in records] == pytest.approx([110e-6 * price for price in PRICES.values()])


def test_a_whole_run_cuts_the_bill_with_no_author_and_draws_score_against_cost(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ShopModel(lambda body: answer(body["model"], number_in(body))) as server:
        today, *pool = tables(server).values()
        result = trinity.optimize(plain, cases(60), model=today, models=pool, goal="cost", margin=0.15)
        asked = [(body["model"], number_in(body)) for body in server.requests]
        with trinity.load(result.export("export"), model=today, models=pool) as trained, trained.serve() as llm:
            assert [plain(case, llm) for case in cases(2)] == ["yes", "yes"]
    assert (result.verdict, result.gain) == ("cheaper", 0)
    assert 0.3 < result.cost_ratio < 0.7
    assert len(asked) == len({*asked}), "no reply is paid for twice"
    assert sum(model == "huge" for model, _ in asked) == 20
    assert str(result).startswith("The agent is cheaper: its score changed by 0 points")

    with browser_page() as page:
        page.set_content(page_of([result.run]))
        for size in (DESKTOP, PHONE):
            page.set_viewport_size(size)
            today, delivered = (page.locator(f".frontier {each} circle").first for each in (".dropped", ".kept"))
            assert delivered.bounding_box()["x"] < today.bounding_box()["x"]
            assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert page.inner_text("h1") == "The agent is cheaper" and "cascade" in page.inner_text(".change h3")
        assert MARKUP in page.inner_text("#run1-cost") and page.locator("#hit").count() == 0


def test_doctor_says_how_many_cases_the_margin_needs(capsys):
    print_margin(0.02, 200)
    assert re.search(r"needs about 1,032 test cases.*enough for a margin of 0\.05", capsys.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"models": []}, "needs cheaper models to try"),
        ({"margin": 2}, "for two points, give 0.02"),
        ({"goal": "score", "margin": 0.05}, 'margin needs goal = "cost"'),
        ({"goal": "price"}, "'score' or 'cost'"),
        ({"propose": lambda harness, episodes: harness}, "neither a protocol nor a proposer"),
    ],
)
def test_a_goal_that_cannot_be_met_is_refused_before_any_call(tmp_path, arguments, said):
    with ShopModel() as server, pytest.raises(BadInput, match=said):
        trinity.optimize(plain, cases(30), model=server.table(), out=tmp_path, **{"goal": "cost"} | arguments)
    assert server.requests == []
