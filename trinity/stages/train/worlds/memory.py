"""What the Creator keeps from one world to the next: skills, audit rules, and the worlds themselves."""

import contextlib
from dataclasses import dataclass, field
from typing import NamedTuple

from trinity.core.data import JsonObject, Record
from trinity.core.text import clip
from trinity.ledger.records.training import Attempt, Audit, CaseBatch, Rule
from trinity.sandbox.cells import Sandbox, SandboxFault

#: How many of the latest skills, rules and outcomes a prompt shows. Every rule is still executed.
SHOWN = 6


class WorldOutcome(NamedTuple):
    attempt: Attempt
    #: What became of it.
    text: str


class RuleCheck(Record):
    rule: Rule
    #: Why the rule was not kept. None if it was.
    problem: str | None


@dataclass
class CreatorMemory:
    skills: list[str] = field(default_factory=list)
    rules: list[Rule] = field(default_factory=list)
    #: The last attempt of each tuned or coded world.
    outcomes: list[WorldOutcome] = field(default_factory=list)
    #: The generated cases of the worlds that passed.
    batches: list[CaseBatch] = field(default_factory=list)

    async def audit(self, attempt: Attempt, sandbox: Sandbox) -> list[Audit]:
        """Apply every rule to a coded world. A rule that crashes was written for other worlds, and is ignored."""
        audits = []
        for rule in self.rules:
            with contextlib.suppress(SandboxFault):
                audits.append(Audit(name=f"learnt: {rule.description}", problem=await _apply(rule, attempt, sandbox)))
        return audits

    async def check_rule(self, rule: Rule, faulty: Attempt, sandbox: Sandbox) -> RuleCheck:
        """Check that a new rule refuses the version that it was written for, and none of the latest sound worlds."""
        sound = [attempt for attempt, _ in self.outcomes if attempt.program and attempt.problem is None]
        try:
            if await _apply(rule, faulty, sandbox) is None:
                return RuleCheck(rule=rule, problem="it does not refuse the faulty version")
            for world in sound[-SHOWN - 1 :]:
                if await _apply(rule, world, sandbox) is not None:
                    return RuleCheck(rule=rule, problem=f"it refuses the sound world {world.label}")
        except SandboxFault as fault:
            return RuleCheck(rule=rule, problem=f"it {fault}")
        return RuleCheck(rule=rule, problem=None)


async def _apply(rule: Rule, attempt: Attempt, sandbox: Sandbox) -> str | None:
    """Return the rule's reason to refuse a coded world, or None. Raises SandboxFault."""
    assert attempt.program is not None
    inputs: JsonObject = {"source": attempt.program.source, "settings": attempt.design}
    async with sandbox.cell() as cell:
        output, _ = await cell.run(rule.source, inputs | {"plays": [play.as_json() for play in attempt.plays]}, None)
    return clip(str(output), 400) if output else None
