"""Where a coded world is written, repaired and reviewed, and where the Creator notes what it learns."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

from trinity.adapters.coded import MAX_WORLD_QUESTIONS
from trinity.core.data import Record
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Attempt, Audit, Rule, WorldProgram
from trinity.models.structured import AuthorReply, sized
from trinity.runtime.context import Context
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds import plays as shortcuts
from trinity.stages.train.worlds.audits import rule_problem, scope_of
from trinity.stages.train.worlds.evolver import IDEA_CHARS, Blueprint, Design
from trinity.stages.train.worlds.request import SHOWN, CreatorMemory, NoWorld, WorldChecks, WorldRequest


@dataclass(frozen=True)
class Draft:
    design: Design
    #: None for a tuned world.
    program: WorldProgram | None = None


_SCRIPT_CHARS, _SKILL_CHARS, _RULE_CHARS, _REASON_CHARS = 4000, 400, 100, 600


class WrittenWorld(AuthorReply):
    source: Annotated[str, sized(1, "code_chars")]
    trial: Annotated[str, sized(0, _SCRIPT_CHARS)]


class RepairedWorld(WrittenWorld):
    idea: Annotated[str, sized(0, IDEA_CHARS)]
    skill: Annotated[str, sized(0, _SKILL_CHARS)]
    rule_description: Annotated[str, sized(0, _RULE_CHARS)]
    rule_source: Annotated[str, sized(0, _SCRIPT_CHARS)]


class WorldReview(AuthorReply):
    reason: Annotated[str, sized(1, _REASON_CHARS)]
    needs_capability: bool


class RuleCheck(Record):
    rule: Rule
    #: Why the rule was not kept. None if it was.
    problem: str | None


@dataclass
class Workspace:
    context: Context
    request: WorldRequest
    blueprint: Blueprint
    memory: CreatorMemory
    checks: WorldChecks
    _skills: list[str] = field(default_factory=list)
    #: Each with the address of its repair, and the version that it was written against.
    _rules: list[tuple[Address, Rule, Attempt]] = field(default_factory=list)

    async def write(
        self, address: Address, design: Design, earlier: Sequence[Attempt] = (), screening: str = ""
    ) -> Draft:
        """Write the first version, or a repair of the last of `earlier`. Raises NoWorld."""
        project, scope = self.context.project, scope_of(earlier)
        chars = project.authoring.evidence_chars // 4
        evidence = Evidence(self.request.episodes[:2], chars, exact=True, images=min(project.images_for("author"), 2))
        prompt = render(
            __package__,
            "write",
            order=self.request,
            blueprint=self.blueprint,
            design=design,
            evidence=evidence.text,
            skills=[*self.memory.skills, *self._skills][-SHOWN:],
            rules=self.memory.rules[-SHOWN:],
            last=earlier[-1] if earlier else None,
            scope=scope and scope[1],
            screening=screening,
            left=project.training.world_attempts - len(earlier),
            project=project,
            checks=self.checks,
            shortcuts=shortcuts,
            asks=MAX_WORLD_QUESTIONS,
        )
        wanted = (RepairedWorld if earlier else WrittenWorld).within(code_chars=project.authoring.code_chars)
        answer = await self.context.authors.ask(address, "author", prompt, wanted, images=evidence.images)
        if answer is None:
            raise NoWorld("the author gave no usable code")
        if isinstance(answer, RepairedWorld):
            self._note(address, answer, earlier[-1])
            self.blueprint = replace(self.blueprint, idea=answer.idea.strip() or self.blueprint.idea)
        named = {"name": self.blueprint.name, "idea": self.blueprint.idea}
        return Draft(design, WorldProgram(**named, source=answer.source, trial=answer.trial))

    async def review(self, address: Address, attempt: Attempt, screening: Sequence[Episode]) -> Audit:
        """Ask a reviewer, who took no part in building the world, whether it needs the capability."""
        project = self.context.project
        chars = project.authoring.evidence_chars // 2
        evidence = Evidence(screening, chars, exact=True, images=project.images_for("reviewer"))
        prompt = render(
            __package__,
            "review",
            order=self.request,
            blueprint=self.blueprint,
            attempt=attempt,
            evidence=evidence.text,
            checks=self.checks,
        )
        answer = await self.context.authors.ask(
            address, "reviewer", prompt, WorldReview.within(), images=evidence.images
        )
        answer = answer or WorldReview(reason="the reviewer gave no usable answer", needs_capability=False)
        return Audit(name="needs the capability", problem=None if answer.needs_capability else answer.reason)

    async def learnt(self, world: Attempt | None) -> CreatorMemory:
        """Return the skills and rules for later worlds. Rules are kept only with a passing `world` to test them on."""
        if world is None:
            return CreatorMemory(skills=tuple(self._skills))
        judged = [
            await self.context.journal.once("rule", address, RuleCheck, partial(self._judge, rule, faulty, world))
            for address, rule, faulty in self._rules
        ]
        rules = tuple(each.rule for each in judged if each.problem is None)
        return CreatorMemory(skills=tuple(self._skills), rules=rules, sound=(world,))

    async def _judge(self, rule: Rule, faulty: Attempt, world: Attempt) -> RuleCheck:
        return RuleCheck(
            rule=rule, problem=await rule_problem(rule, faulty, [world, *self.memory.sound], self.context.sandbox)
        )

    def _note(self, address: Address, answer: RepairedWorld, faulty: Attempt) -> None:
        if answer.skill.strip():
            self._skills.append(answer.skill.strip())
        if answer.rule_source.strip():
            rule = Rule(description=answer.rule_description.strip() or "a rule", source=answer.rule_source)
            self._rules.append((address, rule, faulty))
