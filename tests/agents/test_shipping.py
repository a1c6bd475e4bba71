"""What may be exported and served, and what a second round is compared with."""

import json
from datetime import datetime
from pathlib import Path

import pytest

import trinity
from tests.support.plain_agents import CAREFUL, chat, module, plain, proposing, questions
from trinity.core.errors import BadInput
from trinity.reports.metrics import measure
from trinity.reports.page import page_of
from trinity.stages.pipeline.exports import export_of


def served(folder, model, case, **options):
    with trinity.load(folder, model, **options) as trained, trained.serve() as llm:
        return plain(case, llm)


def test_a_result_keeps_its_own_harness_and_run_after_another_call_took_its_folder(train):
    first = train(cases=questions(topic="invoice"), propose=proposing(system_prompt="Bill carefully."))
    second = train(cases=questions(30, "symptom"), propose=proposing(system_prompt="Diagnose carefully."))
    text = (first.export("export") / "export.json").read_text()
    assert "Bill carefully." in text and "Diagnose" not in text
    assert [export_of(each.run).served("agent") for each in (first, second)] == [first.harness, second.harness]


def test_a_harness_that_tested_worse_is_exported_and_served_only_by_force(train, shop):
    shop.policy = lambda body: "yes" if ("Trick" in json.dumps(body)) == ("train" in json.dumps(body)) else "no"
    cases = [case | {"split": part} for part in ("train", "test") for case in questions(12, part)]
    result = train(cases=cases, propose=proposing(system_prompt="Trick."), settings={"task": {"split": "split"}})
    with pytest.raises(BadInput, match="makes the agent worse"):
        result.export("export")
    assert not Path("export").exists()
    stored = json.loads((result.export("export", force=True) / "export.json").read_text())
    assert stored["tested"] == {"verdict": "worse", "gain": -1, "interval": [*result.interval]}
    with pytest.raises(BadInput, match="force=True"):
        trinity.load("export", shop.table())
    assert served("export", shop.table(), {"q": "test 99"}, force=True) == "no"


def test_a_task_that_tested_worse_is_refused_although_the_others_gained(exporting, shop):
    file = exporting(system_prompt="Trick.") / "export.json"
    export = json.loads(file.read_text())
    export["tasks"]["shop"]["tested"] = {"verdict": "worse", "gain": -0.5, "interval": [-0.7, -0.3]}
    file.write_text(json.dumps(export))
    with trinity.load(file.parent, shop.table()) as trained:
        for begin in (trained.serve, trained.start):
            with pytest.raises(BadInput, match="worse at shop"):
                begin("shop")


@pytest.mark.parametrize("hook", ["act", "repair"])
def test_a_harness_that_answers_for_the_model_is_served_to_another_model_only_by_force(exporting, shop, hook):
    folder, other = exporting(modules=[module(hook, "'mine'")]), shop.table(model="stronger")
    for model in (other, lambda request: "text"):
        with pytest.raises(BadInput, match=r"tested with m, and not with .* answers in the model's place"):
            trinity.load(folder, model)
    assert served(folder, shop.table(), {"q": "?"}) == served(folder, other, {"q": "?"}, force=True) == "mine"


@pytest.fixture
def round_two(train, shop, exporting):
    """Trains again, from an export that handles refunds, on cases of which a quarter are about seats."""
    shop.policy = lambda body: "yes" if f"Handle {body['messages'][-1]['content'][:5]}" in json.dumps(body) else "no"
    live = exporting(own_prompt="Answer.", system_prompt="Handle refunds.")
    cases = questions(30, "refunds again") + questions(30, "seats")
    settings = {"training": {"start_from": str(live)}}
    return lambda **arguments: train(cases=cases, out="two", settings=settings, **{"max_episodes": 60} | arguments)


@pytest.mark.parametrize("episodes", [5, 60])
def test_a_second_round_that_finds_nothing_claims_nothing_and_keeps_what_is_served(round_two, episodes):
    result = round_two(propose=lambda harness, episodes: None, max_episodes=episodes)
    assert (result.gain, result.verdict, result.harness.system_prompt) == (0, "unclear", "Handle refunds.")
    assert 0 < result.base < 1 and "No change was kept" in str(result)


def test_a_second_round_claims_only_its_own_gain(round_two):
    result = round_two(propose=proposing(system_prompt="Handle refunds. Handle seats."))
    assert (result.trained, result.verdict) == (1, "better") and 0.3 < result.base < 0.7
    assert "than the harness that you run today" in str(result) and "Today against trained" in page_of([result.run])


def test_an_export_that_no_longer_fits_the_prompt_is_not_changed_untested(train):
    train().export("live")
    settings = {"training": {"start_from": "live"}}
    result = train(
        lambda case, llm: chat(llm, "Wholly new.", case["q"]),
        questions(topic="new"),
        out="two",
        settings=settings,
        propose=lambda harness, episodes: None,
    )
    assert result.base == 0 and result.harness.system_for("Wholly new.") != CAREFUL


def test_a_second_look_at_the_same_cases_has_a_wider_interval(train):
    first, second = (train(out=text, propose=proposing(system_prompt=f"{text} carefully.")) for text in ("A", "B"))
    p_values = [measure([each.run]).overall.p_value for each in (first, second)]
    assert first.gain == second.gain and second.interval[0] < first.interval[0]
    assert p_values[1] == pytest.approx(2 * p_values[0]) and "allows for 2 looks" in str(second)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%A, %B %d, %Y", "%d %b %Y at %I:%M %p", "%m/%d/%Y", "%Y-%m-%dT%H:%M:%S"])
@pytest.mark.parametrize("trained", ["Add it up. Today is {}. Be careful.", "Be careful.", "On {}:\nbe careful."])
def test_a_trained_prompt_is_the_tested_one_on_a_later_day(form, trained):
    then, now = (datetime(*day).strftime(form) for day in [(2025, 1, 31, 9), (2025, 2, 1, 17, 5)])
    own = "Add it up. Today is {}."
    harness = trinity.Harness(own_prompt=own.format(then), system_prompt=trained.format(then))
    assert [harness.system_for(own.format(day)) for day in (then, now)] == [trained.format(then), trained.format(now)]


def test_a_prompt_that_the_harness_does_not_recognise_is_passed_on_with_one_warning(serve, shop, caplog):
    llm = serve(own_prompt="Answer.", system_prompt=CAREFUL)
    for prompt in ("Answer.", "Wholly new.", "Wholly new."):
        chat(llm, prompt, "Hi.")
    assert [body["messages"][0]["content"] for body in shop.requests] == [CAREFUL, "Wholly new.", "Wholly new."]
    assert caplog.text.count("is not the one that was trained") == 1


def test_an_edited_agent_on_the_same_cases_is_a_second_look_although_the_harness_is_the_same(train):
    results = [train(lambda case, llm, text=text: chat(llm, text, case["q"])) for text in ("Answer.", "Reply.")]
    assert ["allows for 2 looks" in str(each) for each in results] == [False, True]
