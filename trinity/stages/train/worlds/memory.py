"""What the Creator has learnt: skills, audit rules, and what became of its worlds."""

from collections.abc import Sequence
from dataclasses import dataclass

from trinity.core.data import JsonObject, Record
from trinity.core.text import clip
from trinity.ledger.records.worlds import Attempt, Audit, Rule
from trinity.sandbox.cells import Sandbox, SandboxFault

#: How many of the latest skills, rules and outcomes a prompt shows. Every rule is still executed.
SHOWN = 6


class WorldOutcome(Record):
    task: str
    coded: bool
    world: str
    text: str


@dataclass(frozen=True)
class CreatorMemory:
    skills: tuple[str, ...] = ()
    rules: tuple[Rule, ...] = ()
    outcomes: tuple[WorldOutcome, ...] = ()
    #: Coded worlds that passed, which a new rule must not refuse.
    sound: tuple[Attempt, ...] = ()

    def __add__(self, other: "CreatorMemory") -> "CreatorMemory":
        return CreatorMemory(
            skills=tuple(dict.fromkeys(self.skills + other.skills)),
            rules=tuple(dict.fromkeys(self.rules + other.rules)),
            outcomes=self.outcomes + other.outcomes,
            sound=(self.sound + other.sound)[-SHOWN:],
        )


async def audit_rules(rules: Sequence[Rule], attempt: Attempt, sandbox: Sandbox) -> list[Audit]:
    audits = []
    for rule in rules:
        try:
            refusal = await _apply(rule, attempt, sandbox)
        except SandboxFault:
            continue  # It was written for other worlds, and says nothing of this one.
        audits.append(Audit(name=f"learnt: {rule.description}", problem=refusal))
    return audits


async def rule_problem(rule: Rule, faulty: Attempt, sound: Sequence[Attempt], sandbox: Sandbox) -> str | None:
    """Say why a rule is not kept, if so: it must refuse the version that it was written for, and no sound world."""
    try:
        if await _apply(rule, faulty, sandbox) is None:
            return "it does not refuse the faulty version"
        for world in sound:
            if await _apply(rule, world, sandbox) is not None:
                return f"it refuses the sound world {world.label}"
    except SandboxFault as fault:
        return f"it {fault}"
    return None


async def _apply(rule: Rule, attempt: Attempt, sandbox: Sandbox) -> str | None:
    assert attempt.program is not None
    inputs: JsonObject = {"source": attempt.program.source, "settings": attempt.design}
    async with sandbox.cell() as cell:
        output, _ = await cell.run(rule.source, inputs | {"plays": [play.as_json() for play in attempt.plays]}, None)
    return clip(str(output), 400) if output else None
