"""Cases that the model cannot tell apart stay in one pool, and count once."""

import json
import random

import pytest

from tests.support.plain_agents import questions
from tests.support.repeated_cases import QUESTIONS, labelled, simulate
from trinity.core.errors import BadInput
from trinity.reports.metrics import measure


def pools_of(result, field):
    pools = json.loads((result.run / "discover/handoff.json").read_text())["pools"]["agent"]
    return {name: [case["instance"][field] for case in cases] for name, cases in pools.items()}


@pytest.mark.parametrize("copies", ["ids", "retyped", "notes"])
def test_learning_repeated_questions_by_heart_is_no_gain(tmp_path, monkeypatch, copies):
    monkeypatch.chdir(tmp_path)
    result = simulate(0, copies)
    assert result.verdict == "unclear" and measure([result.run]).overall.instances <= QUESTIONS


def test_repeats_under_other_ids_are_used_once_and_the_run_says_so(train, capsys):
    cases = [case | {"id": f"{copy}-{case['q']}"} for copy in range(5) for case in questions()]
    result = train(cases=cases)
    used = [text for pool in pools_of(result, "q").values() for text in pool]
    assert sorted(used) == sorted(case["q"] for case in questions()) and result.verdict == "better"
    assert "96 of its 120 cases repeat others" in capsys.readouterr().err


def test_repeats_that_only_the_requests_reveal_count_once_in_the_interval(train):
    cases = [
        case | {"split": part, "note": f"{word} remark"}
        for part, count in (("train", 12), ("test", 3))
        for case in questions(count, part)
        for word in ("first", "second", "third", "fourth", "fifth")
    ]
    result = train(cases=cases, settings={"task": {"split": "split"}})
    assert (result.gain, result.verdict, measure([result.run]).overall.instances) == (1, "unclear", 3)


def test_a_question_that_an_export_was_trained_on_is_not_tested_under_a_new_id(train):
    old = [case | {"id": number} for number, case in enumerate(questions(40))]
    first = train(cases=old)
    trained_on = {*pools_of(first, "q")["practice"], *pools_of(first, "q")["gate"]}
    new = [case | {"id": 100 + case["id"], "q": case["q"].upper()} for case in old] + questions(20, "fresh")
    second = train(cases=new, out="two", settings={"training": {"start_from": str(first.export("live"))}})
    tested = {text.lower() for text in pools_of(second, "q")["test"]}
    assert tested and not tested & trained_on


def test_a_group_stays_in_one_pool_and_counts_once(train):
    cases = [case | {"chat": number // 4} for number, case in enumerate(labelled(random.Random(0), 80))]
    result = train(cases=[case | {"answer": "yes"} for case in cases], group="chat")
    chats = {name: {*values} for name, values in pools_of(result, "chat").items()}
    assert sum(map(len, chats.values())) == 20 == len(set().union(*chats.values()))
    assert measure([result.run]).overall.instances == len(chats["test"]) == len(pools_of(result, "chat")["test"]) / 4


def test_a_group_that_no_case_has_is_refused_before_any_call(train, shop):
    with pytest.raises(BadInput, match=r"no case has the field 'chat'\. They have: answer, q"):
        train(group="chat")
    assert shop.requests == []
