"""A verdict is for the agent as it is now, and an agent that has not changed is not paid for again."""

import functools
import json
import time
import uuid
from datetime import datetime
from pathlib import Path

import pytest

from tests.support.plain_agents import CAREFUL, careful_model, chat, post, proposing
from trinity.core.errors import LimitReached


def decorated(text):
    def inner(case, llm):
        return chat(llm, text, case["q"])

    @functools.wraps(inner)
    def traced(*arguments):
        return inner(*arguments)

    return traced


def from_a_file(text):
    Path("prompt.txt").write_text(text)
    return lambda case, llm: chat(llm, Path("prompt.txt").read_text(), case["q"])


def stamped(text):
    return lambda case, llm: chat(llm, f"{text} {uuid.uuid4()} It is {datetime.now():%Y-%m-%d %H:%M:%S}.", case["q"])


@pytest.mark.parametrize("agent_with", [decorated, from_a_file, stamped])
def test_an_edit_that_no_hash_of_code_shows_gets_a_new_verdict(train, agent_with, capsys):
    assert train(agent_with("Answer.")).base == 0
    edited = train(agent_with("Answer carefully."))
    assert (edited.base, edited.gain, edited.verdict) == (1, 0, "unclear")
    assert "the system prompt was" in capsys.readouterr().err


def test_a_scorers_edited_helper_scores_the_same_replies_again_for_free(train, shop):
    accepted = {"yes"}
    arguments = {"score": lambda case, output: output in accepted}
    assert train(**arguments).verdict == "better"
    paid = len(shop.requests)
    accepted.clear()
    again = train(**arguments)
    assert (again.trained, again.verdict, len(shop.requests)) == (0, "unclear", paid)


def test_an_edit_that_touches_one_test_case_pays_for_that_case_alone(train, shop):
    hints = {}

    def agent(case, llm):
        return chat(llm, "Answer.", case["q"] + hints.get(case["q"], ""))

    first, paid = train(agent), len(shop.requests)
    tested = json.loads((first.run / "discover/handoff.json").read_text())["pools"]["agent"]["test"]
    hints[tested[-1]["instance"]["q"]] = ", carefully"
    assert train(agent).base == 1 / len(tested) and len(shop.requests) == paid + 2


def test_a_changed_setting_is_an_edit_also_beside_a_random_id(train, shop):
    def agent(case, llm):
        return chat(llm, f"Answer. {uuid.uuid4()}", case["q"], **settings)

    shop.policy = lambda body: "yes" if body["temperature"] == 0 else careful_model(body)
    settings = {"temperature": 1}
    assert train(agent).base == 0
    settings = {"temperature": 0}
    assert train(agent).base == 1


@pytest.mark.parametrize("stamp", [uuid.uuid4, lambda: f"{time.time():.0f}"])
def test_the_clock_and_random_ids_are_no_edit_so_a_resume_pays_for_nothing_twice(train, shop, stamp):
    def agent(case, llm):
        return chat(llm, f"Answer.\nRequest {stamp()}", case["q"])

    with pytest.raises(LimitReached):
        train(agent, max_calls=5)
    first, paid = train(agent), len(shop.requests)
    assert train(agent) == first and len(shop.requests) == paid and not [*first.run.glob("earlier-*")]


def test_a_live_tool_that_now_answers_otherwise_repeats_the_test_but_not_the_training(train, shop):
    def agent(case, llm):
        call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
        turns = [{"role": "system", "content": "Answer."}, {"role": "user", "content": case["q"]}]
        turns += [
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": weather},
        ]
        return post(llm, turns)["content"]

    def propose(harness, episodes):
        asked.append(1)
        return proposing(system_prompt=CAREFUL)(harness, episodes)

    weather, asked = "Sunny.", []
    train(agent, propose=propose)
    weather, proposals, paid = "Icy: drive carefully.", len(asked), len(shop.requests)
    assert train(agent, propose=propose).base == 1
    assert (len(asked), len(shop.requests) - paid) == (proposals, 2 * 9)


def test_a_time_that_the_trained_prompt_replaces_keeps_the_gain_and_is_no_edit(train, shop):
    def agent(case, llm):
        return chat(llm, f"Answer.\nRequest {now + (len(shop.requests) > 12)}", case["q"])

    now = int(time.time())
    first, paid = train(agent), len(shop.requests)
    now += 1
    assert first.trained == 1 and train(agent) == first and len(shop.requests) == paid
