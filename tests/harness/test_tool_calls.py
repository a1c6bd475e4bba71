"""Turns with several tool calls, in runs and in exports."""

import asyncio
import json

import pytest

import trinity
from tests.support.exports import export_harness
from tests.support.harnesses import written
from tests.support.projects import rows, run, write_project
from tests.support.server import calling
from trinity.core.messages import Image, Message, ProviderBlock, Text, ToolCall, ToolResult
from trinity.core.progress import Progress
from trinity.harness.export import read_export, write_export
from trinity.ledger.run import verified
from trinity.stages.pipeline.exports import export_of
from trinity.stages.pipeline.replay import replay

TOOLS = [{"name": "put", "input_schema": {"type": "object", "properties": {"n": {"type": "integer"}}}}]
#: Written for one call a step. It is won by putting 1, 2 and 3, and then saying "Done.".
SHELF = f"""
from trinity import Driver, Observation, Receipt, Session

class Shelf(Driver):
    shares_process = True

    def reset(self, world, instance=None):
        text = f"Fill shelf {{instance['seed']}}. "
        return Session(observation=Observation(text=text), action_schema={{"type": "string"}}, tools={TOOLS}, state=[])

    def step(self, session, action):
        if isinstance(action, str):
            return Receipt(observation=Observation(), done=True, success=session.state == [1, 2, 3])
        session.state.append(action["arguments"]["n"])
        session.tools = [] if session.state[-1] == 0 else session.tools
        told = session.agent_turn and f"{{session.agent_turn.index}} of {{len(session.agent_turn.calls)}}"
        return Receipt(observation=Observation(text=f"Put {{session.state[-1]}}."), feedback=told)

def create_driver(options):
    return Shelf(options)
"""
EXPLORE = ["discover", "explore"]


def puts(*numbers):
    return [("put", {"n": number}) for number in numbers]


def shelves(folder, server, provider, **tables):
    tables = {"exploration": {"episodes": 2}} | tables
    return write_project(
        folder, server.url, driver=SHELF, tasks=[{"id": "shop"}], model={"provider": provider}, **tables
    )


def results_in(body):
    """The ids and texts of the tool results in a request of either protocol."""
    found = [(each["tool_call_id"], each["content"]) for each in body["messages"] if each["role"] == "tool"]
    blocks = [block for each in body["messages"] if isinstance(each["content"], list) for block in each["content"]]
    return found + [(each["tool_use_id"], each["content"][0]["text"]) for each in blocks if "tool_use_id" in each]


def first_then_done(first):
    def policy(body):
        if not results_in(body):
            raise first
        return "Done." if "tools" in body else '{"answer": "Done."}'

    return policy


@pytest.mark.parametrize("provider", ["openai", "anthropic"])
def test_a_turn_with_three_calls_plays_records_and_replays_whole(server, tmp_path, provider):
    server.policy = first_then_done(calling(provider, *puts(1, 2, 3), text="All three."))
    out = run(shelves(tmp_path / "p", server, provider), tmp_path / "run", EXPLORE)
    assert rows(out, "SELECT DISTINCT outcome, steps, calls FROM episodes") == [("won", 4, 2)]
    assert results_in(server.requests[-1]) == [("c1", "Put 1."), ("c2", "Put 2."), ("c3", "Put 3.")]
    assert "parallel" not in json.dumps(server.requests)

    steps = json.loads(rows(out, "SELECT trajectory FROM episodes")[0][0])
    assert [step["feedback"] for step in steps] == ["0 of 3", "1 of 3", "2 of 3", None]
    assert steps[2]["decision"]["turn"]["text"] == "All three."
    parts = json.loads(rows(out, "SELECT parts FROM calls WHERE reply = 'All three.'")[0][0])
    assert [part.get("id") for part in parts] == [None, "c1", "c2", "c3"]

    paid = len(server.requests)
    asyncio.run(replay(verified(out), Progress()))
    assert len(server.requests) == paid


def test_a_turn_with_one_invalid_call_is_not_played_at_all(server, tmp_path):
    server.policy = first_then_done(calling("openai", *puts(1, "two", 3)))
    out = run(shelves(tmp_path / "p", server, "openai"), tmp_path / "run", EXPLORE)
    assert rows(out, "SELECT DISTINCT steps FROM episodes") == [(1,)]
    assert ["'two' is not of type" in text for _, text in results_in(server.requests[-1])] == [True] * 3


def test_a_call_that_an_earlier_one_has_made_illegal_is_not_run(server, tmp_path):
    server.policy = first_then_done(calling("openai", *puts(0, 1)))
    out = run(shelves(tmp_path / "p", server, "openai"), tmp_path / "run", EXPLORE)
    assert rows(out, "SELECT DISTINCT steps FROM episodes") == [(2,)]
    assert results_in(server.requests[-1])[1][1].startswith("This call was not run")


MODULES = {
    "advise": written("advise", ["history"], "return f\"{len(inputs['history'])} done.\", None"),
    "veto": written("veto", ["proposal"], "return 'Not nine.' if '9' in str(inputs['proposal']) else None, None"),
    "tool": written("tool", ["query"], "return 'Put 1, 2 and 3.', None"),
}


@pytest.mark.parametrize(("provider", "hook"), [("openai", "advise"), ("anthropic", "veto"), ("openai", "tool")])
def test_an_export_and_its_run_send_the_same_bytes(server, tmp_path, provider, hook):
    def policy(body):
        """It fills the shelf only after a word from a module."""
        results, sent = [text for _, text in results_in(body)], json.dumps(body)
        if any(text.startswith(("Put 3.", "Put 9.")) for text in results):
            return "Done."
        if any(word in sent for word in ("0 done.", "Not nine.", "Put 1, 2 and 3.")):
            raise calling(provider, *puts(1, 2, 3), text="Now I know.")
        raise calling(provider, *puts(9), *[("module_own", {"query": "How?"})] * ("module_own" in sent))

    server.policy = policy
    project = shelves(tmp_path / "p", server, provider, agent={"system_prompt": "Mine."}, evaluation={"instances": 1})
    given = read_export(export_harness(tmp_path / "given", modules=[MODULES[hook]]))
    out = run(project, tmp_path / "run", ["discover", "evaluate"], given={"export": given.as_json()})
    [(trajectory,)] = rows(out, "SELECT trajectory FROM episodes WHERE pool = 'test' AND outcome = 'won'")
    write_export(export_of(out), tmp_path / "export")
    steps, in_run = json.loads(trajectory), list(server.bodies)
    server.bodies.clear()

    model = {"provider": provider, "model": "m", "base_url": server.url}
    with trinity.load(tmp_path / "export", model) as agent, agent.start("shop") as episode:
        actions = [episode.act(step["observation"]["text"], {"type": "string"}, tools=TOOLS) for step in steps]
    assert actions == [step["decision"]["action"] for step in steps] and len(actions) == 4
    assert len(server.bodies) == 2 + (hook != "advise") and all(body in in_run for body in server.bodies)
    if hook == "advise":
        assert results_in(server.requests[-1]) == [(f"c{n}", f"Put {n}.\nNote: {n} done.") for n in (1, 2, 3)]


CALL = ToolCall(id="1", name="put", arguments="{}")


@pytest.mark.parametrize(
    ("parts", "flat"),
    [
        ([ProviderBlock(block={"type": "thinking"}), Text(text="a"), CALL], True),
        ([Image(data=b"\xff"), Text(text="a")], True),
        ([ToolResult(call_id="1", text="a", images=(b"\xff",))], True),
        ([CALL, Text(text="a")], False),
        ([CALL, CALL], False),
        ([Text(text="a"), Text(text="b")], False),
        ([ToolResult(call_id="1", text="a"), Image(data=b"\xff")], False),
    ],
)
def test_a_message_comes_back_whole_from_json_and_is_flat_where_that_loses_nothing(parts, flat):
    text = Message(role="user", parts=parts).model_dump_json()
    assert list(Message.model_validate_json(text).parts) == parts and ("parts" not in json.loads(text)) == flat
