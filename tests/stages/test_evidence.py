from trinity.adapters.playable import Case
from trinity.core.tools import Tool, schema_of_calls
from trinity.harness.agent import Decision
from trinity.harness.sites import Call
from trinity.ledger.records.episodes import Episode, Step, StoredObservation
from trinity.stages.evidence import Evidence, definitions_of_tools, transcript

PROMPT, FIND = "You sell.\nCustomer: {{variable 1}}", {"tool": "find", "arguments": {}}


def step(text, action, schema, system=None, site=1):
    seen, call = StoredObservation(text=text, images=(), data=None), Call(model=f"m{site}")
    return Step(
        observation=seen, action_schema=schema, decision=Decision(action=action), system=system, call=call, site=site
    )


def episode(*steps):
    known = {"address": "a", "task": "t", "harness": "bare", "reason": "", "case": Case(id="c", instance={})}
    return Episode(**known, pool="practice", outcome="lost", steps=steps)


def tools(name):
    return schema_of_calls({"type": "string"}, [Tool(name=name, description=f"Does {name}.", input_schema={})])


AGENT, CUSTOMER = (tools("find"), "You sell.\nCustomer: Ann"), (tools("leave"), "You buy.", 2)
CHAT = episode(
    step("Begin.", "A mug?", *CUSTOMER),
    step("A mug?", FIND, *AGENT),
    step("3 left", "Yes.", None),
    step("Yes.", "Two, then.", *CUSTOMER),
    step("Two, then.", "Done.", *AGENT),
)


def test_a_transcript_says_who_spoke():
    assert transcript(CHAT, prompt=PROMPT) == [
        'another call (site 2, model m2) | input: "Begin." | system: "You buy." | it says: "A mug?"',
        'user: "A mug?" | system: {"{{variable 1}}":"Ann"} | tools: find | agent calls: {"tool":"find","arguments":{}}',
        'result of find: "3 left" | agent says: "Yes."',
        'another call (site 2, model m2) | input: (the last reply) | it says: "Two, then."',
        'user: "Two, then." | agent says: "Done."',
    ]


def test_each_site_is_shown_with_its_own_tools_and_each_tool_once():
    assert [definitions_of_tools([CHAT, CHAT], site) for site in (1, 2)] == [
        [f'The tool {name}: "Does {name}." Its arguments: {{}}'] for name in ("find", "leave")
    ]
    text = Evidence([CHAT, CHAT], 10_000, exact=True).text
    assert text.count("Does find.") == 1 and "Does leave." not in text


def test_a_drivers_long_schema_is_shown_once():
    game = episode(step("Go.", "a", {"description": "Rules. " * 40}))
    text = Evidence([game, game], 10_000, exact=True).text
    assert text.count("description") == 1 and "action_schema=(as at step 1.1)" in text
