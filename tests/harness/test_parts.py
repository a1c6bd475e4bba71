"""The parts of a harness beyond notes and vetoes: rewording, repairing, trimming, asking and searching."""

import pytest

from tests.support import harnesses
from tests.support.harnesses import NUMBER, play
from trinity import Harness
from trinity.core.tools import with_tools
from trinity.harness.examples import ExampleBank, SolvedCase
from trinity.harness.runner import ModuleFault

BANK = ExampleBank(
    cases=[
        SolvedCase(case="a", text="My card was stolen", answer=1),
        SolvedCase(case="b", text="Someone stole my cards", answer=2),
        SolvedCase(case="c", text="Which exchange rate applies?", answer=3),
    ]
)


def starter(name, **parameters):
    return Harness(modules=[harnesses.starter(name, **parameters)], examples=BANK)


def written(hook, inputs, body):
    return Harness(modules=[harnesses.written(hook, inputs, body)])


def test_a_system_prompt_replaces_the_agents_own_and_gives_the_harness_another_id():
    bare = Harness()
    assert bare.is_bare
    changed = bare.model_copy(update={"system_prompt": "Yours."})
    assert not changed.is_bare and play(changed, ["a"], [0])[1][0].system == "Yours."


@pytest.mark.parametrize("native", [True, False])
def test_a_tool_is_reworded_and_keeps_its_name_and_types(native):
    arguments = {"type": "object", "properties": {"n": NUMBER | {"description": "Old count."}}}
    schema = with_tools(NUMBER, [{"name": "put", "description": "Old tool.", "input_schema": arguments}])
    harness = Harness(tool_descriptions={"put": "New tool.", "put.n": "New count."})
    [bare], [worded] = (play(each, ["a"], [0], [schema], native=native)[1] for each in (Harness(), harness))
    before, after = (repr([each.tools, each.messages, each.reply_schema]) for each in (bare, worded))
    assert "Old tool." in before and after == before.replace("Old ", "New ")


def test_a_repair_replaces_an_action_or_an_invalid_reply_with_no_further_call():
    harness = written("repair", ["proposal", "reply", "problem"], "return 7 if inputs['problem'] else 5, None")
    decisions, requests = play(harness, ["a", "b", "c"], ["seven", 4, 5])
    assert [(each.action, len(each.edits)) for each in decisions] == [(7, 1), (5, 1), (5, 0)]
    assert len(requests) == 3 and requests[1].messages[1].text == '{"answer":7}'


def test_a_repair_to_an_illegal_action_is_the_modules_fault():
    with pytest.raises(ModuleFault, match="own gave an illegal action"):
        play(written("repair", [], "return 'x', None"), ["a"], [1])


def test_a_trim_holds_for_the_rest_of_the_episode():
    body = "return [each['text'].replace('long story', 'x') for each in inputs['messages']], None"
    decisions, requests = play(written("trim", ["messages"], body), ["a long story", "b"], [1, 2])
    assert requests[0].messages[0].text.endswith("a x") and requests[1].messages[0] == requests[0].messages[0]
    assert [len(each.edits) for each in decisions] == [1, 0]


def test_a_trim_must_give_one_text_for_each_message():
    with pytest.raises(ModuleFault, match="one text for each"):
        play(written("trim", ["messages"], "return [], None"), ["a"], [1])


def test_examples_come_most_similar_last_and_never_include_the_case_being_played():
    def shown(case):
        [decision], _ = play(starter("similar_examples", most=2), ["My card was stolen"], [0], case=case)
        return [line.split(" -> ")[1] for line in decision.notes[0].text.splitlines()[1:]]

    assert (shown(None), shown("a")) == (["2", "1"], ["3", "2"])


def test_thinking_first_shows_the_thought_and_keeps_the_question_out_of_the_history():
    [decision], (aside, own) = play(starter("think_first"), ["a"], ["It is four.", 4])
    assert decision.action == 4 and aside.reply_schema is None and "step by step" in aside.messages[-1].text
    assert "It is four." in own.messages[-1].text and "step by step" not in str(own.messages)


@pytest.mark.parametrize(("replies", "action"), [([1, 1], 1), ([1, 2, 2], 2), (["junk", 3, 4], 3)])
def test_a_vote_takes_the_commonest_action_and_stops_at_a_majority(replies, action):
    [decision], requests = play(starter("vote"), ["a"], replies)
    assert (decision.action, len(requests)) == (action, len(replies))


def test_a_check_refuses_an_action_that_the_actor_itself_finds_wrong():
    replies = [1, {"reason": "Too small.", "correct": False}, 2, {"reason": "", "correct": True}]
    [decision], requests = play(starter("check_before_acting"), ["a"], replies)
    assert decision.action == 2 and "Too small." in requests[2].messages[-1].text


def test_a_format_is_repaired_in_a_fresh_context_and_a_valid_reply_costs_nothing():
    decisions, requests = play(starter("repair_format"), ["secret", "b"], ["It is 4", 4, 5])
    assert [each.action for each in decisions] == [4, 5] and len(requests) == 3
    assert "It is 4" in requests[1].messages[0].text and "secret" not in str(requests[1].messages)


@pytest.mark.parametrize(
    ("call", "fault"), [("ask('x', max_tokens=10**9)", "called ask wrongly"), ("examples('x', 0)", "examples wrongly")]
)
def test_a_call_beyond_the_limits_is_the_modules_fault(call, fault):
    body = f"ask, examples = inputs['ask'], inputs['examples']; return {call}, None"
    with pytest.raises(ModuleFault, match=fault):
        play(written("advise", ["ask", "examples"], body), ["a"], [1])


def test_an_act_module_saves_the_call_where_it_decides_and_leaves_the_rest_to_the_actor():
    harness = written("act", ["observation"], "return 0 if inputs['observation']['text'] == 'a' else None, None")
    decisions, [request] = play(harness, ["a", "b"], [4])
    assert [(each.action, len(each.edits)) for each in decisions] == [(0, 1), (4, 0)]
    assert request.messages[1].text == '{"answer":0}'


def test_an_act_that_is_vetoed_goes_to_the_actor_and_an_illegal_one_is_the_modules_fault():
    [veto] = written("veto", ["proposal"], "return 'No.' if inputs['proposal'] == 1 else None, None").modules
    harness = written("act", [], "return 1, None").with_module(veto.model_copy(update={"id": "veto"}))
    [decision], [request] = play(harness, ["a"], [2])
    assert decision.action == 2 and "No." in request.messages[-1].text
    with pytest.raises(ModuleFault, match="own gave an illegal action"):
        play(written("act", [], "return 'x', None"), ["a"], [])


def test_a_chat_is_sent_as_it_is_without_the_episode():
    body = "return inputs['ask'](['1+1', '2', '2+2'], {'type': 'integer'}, system='Add.') + 1, None"
    [decision], [request] = play(written("act", ["ask"], body), ["secret"], [4])
    said = [(each.role, each.text) for each in request.messages]
    assert (decision.action, request.system) == (5, "Add.")
    assert said == [("user", "1+1"), ("assistant", "2"), ("user", "2+2")]


@pytest.mark.parametrize(("call", "why"), [("['a', 'b']", "odd number"), ("'a', system='b'", "system needs fresh")])
def test_a_chat_that_cannot_be_sent_says_why(call, why):
    with pytest.raises(ModuleFault, match=why):
        play(written("act", ["ask"], f"return inputs['ask']({call}), None"), ["a"], [])
