"""The table of hooks is all that a new hook has to be added to."""

from types import SimpleNamespace
from typing import get_args

import pytest

from tests.support.harnesses import play, with_sandbox, written
from trinity import Harness
from trinity.harness.agent import Decision
from trinity.harness.hooks import HOOKS, PHASES, Hook, HookRule
from trinity.harness.module import Module
from trinity.runtime.dry_run import DryRun


def dry_run(module, *decisions):
    seen = SimpleNamespace(text="Seen.", data=None, images=())
    steps = [SimpleNamespace(observation=seen, action_schema={}, decision=decision, site=1) for decision in decisions]
    episode = SimpleNamespace(address="a", case=SimpleNamespace(id="c"), steps=steps)
    return with_sandbox(lambda sandbox: DryRun(sandbox, SimpleNamespace(get=None)).remarks(module, [episode]))


def test_every_hook_has_a_row_and_every_phase_a_hook():
    assert {*get_args(Hook)} == HOOKS.keys() and {rule.when for rule in HOOKS.values()} == {*PHASES, "never"}


def test_a_new_row_runs_in_an_episode_and_in_a_dry_run(monkeypatch):
    def cap(limit, state):
        state.proposal, before = min(state.proposal, limit), state.proposal
        return f"capped {before}" if before > limit else ""

    monkeypatch.setitem(HOOKS, "cap", HookRule("reply", cap, "Its output is the largest action allowed."))
    module = Module.model_construct(**dict(written("repair", [], "return 5, None")) | {"hook": "cap"})
    decisions, _ = play(Harness(modules=[module]), ["a", "b"], [9, 3])
    assert [each.action for each in decisions] == [5, 3]
    assert dry_run(module, Decision(action=9), Decision(action=3)) == ("capped 9", "")


@pytest.mark.parametrize(
    ("hook", "output", "said"),
    [
        ("advise", "[inputs['last_action'], inputs['proposal']]", ("[null,null]", "[1,null]")),
        ("trim", "['x'] * len(inputs['messages'])", ("trimmed 5 characters to 1", "trimmed 18 characters to 3")),
        ("act", "inputs['proposal'] or 2", ("chose 2", "chose 2")),
        ("repair", "inputs['problem'] and inputs['reply']", ("", 'changed the invalid reply to "junk"')),
        ("veto", "f\"No {inputs['proposal']}.\"", ("No 1.", "")),
        ("tool", "1 / 0", ("", "")),
    ],
)
def test_a_dry_run_gives_each_hook_what_it_would_have_seen(hook, output, said):
    module = written(hook, ["last_action", "messages", "proposal", "reply", "problem"], f"return {output}, None")
    assert dry_run(module, Decision(action=1), Decision(problem="no JSON", reply="junk")) == said


def test_the_trained_prompt_is_worked_out_once_for_a_request_of_several_calls(monkeypatch):
    prompts, edited = [], Harness.edited_prompt
    monkeypatch.setattr(Harness, "edited_prompt", lambda self, own: prompts.append(own) or edited(self, own))
    veto = written("veto", ["proposal"], "return 'No.' if inputs['proposal'] == 1 else None, None")
    _, requests = play(Harness(system_prompt="Yours.", modules=[veto]), ["a"], [1, 2])
    assert [each.system for each in requests] == ["Yours."] * 2 and prompts == ["Mine."]
