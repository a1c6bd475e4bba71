import asyncio

import pytest

from tests.support import harnesses
from tests.support.harnesses import NUMBER, starter, with_sandbox
from trinity import Observation
from trinity.config.task import AgentConfig
from trinity.core.driver import FREE_TEXT
from trinity.core.messages import ToolCall
from trinity.core.model import Reply, Usage
from trinity.core.tools import with_tools
from trinity.harness.agent import ActorTraits, Agent
from trinity.harness.module import Harness, Module
from trinity.harness.runner import ModuleFault, Runner, running


def play(modules, *script):
    return harnesses.play(Harness(modules=modules), *script, system="Mine: {{ 1 + 1 }}")


def written(body, kind="inference", inputs=()):
    return harnesses.written("advise", inputs, body, kind)


def test_a_harness_adds_its_note_to_the_bare_prompt_and_nothing_else():
    [bare], [helped] = play([], ["2 + 3?"], [0])[1], play([starter("calculator")], ["2 + 3?"], [0])[1]
    assert bare.system == helped.system == "Mine: {{ 1 + 1 }}"
    assert helped.messages[0].text == bare.messages[0].text + "\nNote: 2 + 3 = 5"


def test_the_actor_picks_the_action_whatever_the_module_says():
    [decision], _ = play([starter("calculator")], ["2 + 3?"], [99])
    assert decision.action == 99


def test_the_conversation_only_grows_and_states_the_schema_when_it_changes():
    _, requests = play([], ["a", "b", "c"], [1, 2, 3], [NUMBER, NUMBER, {"enum": [3]}])
    assert requests[2].messages[:3] == requests[1].messages
    assert ["schema" in request.messages[-1].text for request in requests] == [True, False, True]


def test_an_invalid_reply_is_asked_again_and_three_lose_the_step():
    decisions, requests = play([], ["a", "b"], ["junk", 4, "junk", '{"answer": "4"}', "junk"])
    assert (decisions[0].action, decisions[1].problem) == (4, "the reply holds no JSON object")
    assert "not of type 'integer'" in requests[4].messages[-1].text


def test_a_veto_asks_again_but_the_last_word_is_the_actors():
    decisions, _ = play([starter("no_repeat")], ["wall"] * 3, [1, 1, 2, 1, 2, 1])
    assert [(decision.action, len(decision.vetoes)) for decision in decisions] == [(1, 0), (2, 1), (1, 2)]


@pytest.mark.parametrize(("kind", "heard"), [("memory", ["1", "2"]), ("inference", ["1", "1"])])
def test_only_a_memory_module_carries_state(kind, heard):
    decisions, _ = play([written("n = (carry or 0) + 1; return n, n", kind)], ["a", "b"], [0, 0])
    assert [decision.notes[0].text for decision in decisions] == heard


def test_a_module_sees_only_the_inputs_that_it_declares():
    [decision], _ = play([written("return sorted(inputs), None", inputs=("last_action",))], ["a"], [0])
    assert decision.notes[0].text == '["last_action","parameters"]'


def test_a_prompt_alone_joins_the_users_own():
    module = Module(id="care", kind="planning", hook="prompt", description="", prompt="Take care.")
    assert play([module], ["a"], [0])[1][0].system == "Mine: {{ 1 + 1 }}\n\nTake care."


def test_a_crashing_module_is_a_module_fault():
    with pytest.raises(ModuleFault, match="the module own raised ZeroDivisionError"):
        play([written("1 / 0")], ["a"], [0])


def test_an_action_schema_may_refer_to_its_own_definitions():
    schema = {"$defs": {"n": NUMBER}, "type": "array", "items": {"$ref": "#/$defs/n"}}
    [decision], _ = play([], ["a"], [["x"], [1]], [schema])
    assert decision.action == [1]


def test_a_harness_is_named_by_what_it_does():
    a, b = starter("calculator"), starter("counter")
    owned = Module.model_validate(a.model_dump() | {"node": "root>x"})
    retuned = Module.model_validate(a.model_dump() | {"parameters": {"most": 1}})
    one = Harness().with_module(a).with_module(b)
    assert one.id == Harness().with_module(b).with_module(owned).id != one.with_module(retuned).id


def test_the_actor_may_call_a_tool_twice_before_each_action():
    source = "def run(inputs, carry):\n    return inputs['query'].upper(), None"
    tool = Module(id="shout", kind="inference", hook="tool", description="Shouts.", source=source, inputs=("query",))
    call = {"call_module": "shout", "query": "hi"}
    [first, second], requests = play([tool], ["a", "b"], [call, call, call, 7, call, 8])
    assert (first.action, [note.text for note in first.notes], second.action) == (7, ["HI", "HI"], 8)
    assert ["call_module" in str(request.reply_schema) for request in requests] == [
        True,
        True,
        False,
        False,
        True,
        True,
    ]
    assert "- shout: Shouts." in requests[0].system and requests[1].messages[-1].text == "Note: HI"


def test_no_state_passes_from_one_episode_to_the_next():
    body = "import math; math.n = getattr(math, 'n', 0) + 1; return [math.n, carry], 'carried'"

    async def go(sandbox):
        said = []
        for _ in range(3):
            async with running(Harness(modules=(written(body, "memory"),)), sandbox) as runner:
                said += [note.text for note in await runner.begin_step(Observation(), NUMBER)]
        return said

    assert with_sandbox(go) == ["[1,null]"] * 3


def test_an_invalid_call_in_a_recheck_does_not_get_the_result_of_the_answer_that_stands():
    requests, schema = [], with_tools(None, [{"name": "go"}])

    async def actor(request):
        requests.append(request)
        call = ToolCall(
            id=f"c{len(requests)}", name="go" if request.address.endswith("ask=1") else "fly", arguments="{}"
        )
        return Reply(parts=[call], usage=Usage(input_tokens=1, output_tokens=0))

    agent = Agent(AgentConfig(), Runner(Harness(), None), actor, ActorTraits(native_tools=True, step_tokens=2))
    actions = [asyncio.run(agent.act(Observation(text=text), schema)).action for text in ("Start.", "Gone.")]
    assert actions == [{"tool": "go", "arguments": {}}] * 2
    assert [each.text[:25] for each in requests[2].messages[-2:]] == ["That answer was not valid", "Gone."]


@pytest.mark.parametrize(
    ("schema", "second", "ending"), [(NUMBER, 1, "another, as JSON."), (FREE_TEXT, "A", "another.")]
)
def test_an_actor_is_asked_again_for_json_only_if_it_answers_in_json(schema, second, ending):
    _, [_, again] = play([], ["Go."], [" ", second], [schema])
    assert again.messages[-1].text.endswith(ending)
