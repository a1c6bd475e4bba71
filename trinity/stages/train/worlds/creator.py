"""The Creator builds a world: audit, screen, review, and repair until it suits the agent."""

import math
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated

from trinity.adapters.coded import CodedWorld
from trinity.adapters.playable import Case, Playable
from trinity.core.data import JsonObject, seed_for
from trinity.core.errors import TechnicalFailure
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.core.text import clip
from trinity.harness.module import Harness
from trinity.ledger.records.episodes import Episode
from trinity.ledger.records.training import Attempt, Audit, WorldProgram
from trinity.models.structured import AuthorReply, chosen
from trinity.runtime.context import Context
from trinity.runtime.evaluate import evaluate
from trinity.runtime.player import EpisodeSpec
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds.audits import Auditor, audit_rules, audit_scope, audit_tools
from trinity.stages.train.worlds.evolver import Blueprint, Design, Direction, evolve
from trinity.stages.train.worlds.request import (
    SCREENING_EPISODES,
    CreatorMemory,
    NoWorld,
    WorldChecks,
    WorldOutcome,
    WorldRequest,
)
from trinity.stages.train.worlds.workspace import Draft, Workspace

_PRINTED_CHARS = 3000
_EITHER: list[Direction] = ["easier", "harder"]


class MovePick(AuthorReply):
    move: Annotated[str, chosen("moves")]


@dataclass
class Creator:
    context: Context
    address: Address
    request: WorldRequest
    memory: CreatorMemory
    #: Cases of the gate and test pools, which no world may show.
    sealed: Set[str]
    checks: WorldChecks
    #: The most episodes that its screenings may take together.
    spare: float = math.inf
    attempts: list[Attempt] = field(default_factory=list)
    _workspace: Workspace | None = None

    @property
    def screened(self) -> int:
        """The episodes that screening has taken."""
        return self.checks.screening * sum(attempt.world is not None for attempt in self.attempts)

    async def build(self) -> Attempt:
        """Draft and repair a world until it passes, and return that attempt. Raises NoWorld."""
        if not (most := self.context.project.training.world_attempts):
            raise NoWorld("world_attempts is 0")
        if self.request.task.has_own_agent:
            raise NoWorld("the user's own agent cannot play in a built world")
        draft = await self._first_draft()
        while True:
            address = self._address_of(len(self.attempts) + 1)
            attempt = await self.context.journal.once("world", address, Attempt, partial(self._try, address, draft))
            self.attempts.append(attempt)
            if attempt.problem is None:
                return attempt
            refused = f"attempt {len(self.attempts)}, {attempt.label}, is refused"
            self.context.progress.say(f"{attempt.task}: {refused}: {clip(attempt.problem, 200)}")
            if len(self.attempts) == most or self.screened + self.checks.screening > self.spare:
                raise NoWorld(f"after {len(self.attempts)} attempts, {attempt.problem}")
            draft = await self._repair(draft)

    async def play(self, address: Address, world: Attempt, cases: Sequence[Case], harness: Harness) -> list[Episode]:
        return await evaluate(self.context, address, harness, self.specs(world, cases))

    def specs(self, world: Attempt, cases: Sequence[Case]) -> list[EpisodeSpec]:
        environment = self._environment(world.program)
        return [EpisodeSpec(self.request.task, "world", case, world.world, environment) for case in cases]

    async def last_screening(self) -> list[Episode]:
        return await self._screening(self._address_of(len(self.attempts)), self.attempts[-1])

    async def learnt(self, outcome: str) -> CreatorMemory:
        """Return what to remember of this world for later ones, including its `outcome`."""
        if not self.attempts:
            return CreatorMemory()
        last = self.attempts[-1]
        world = f"{last.label} ({clip(last.program.idea, 300)})" if last.program else last.label
        summary = WorldOutcome(task=last.task, coded=last.program is not None, world=world, text=clip(outcome, 300))
        own = await self._workspace.learnt(None if last.problem else last) if self._workspace else CreatorMemory()
        return own + CreatorMemory(outcomes=(summary,))

    def _address_of(self, attempt: int) -> Address:
        return self.address.at(world=attempt)

    def _environment(self, program: WorldProgram | None) -> Playable:
        driver = self.context.environments.of(self.request.task)
        return CodedWorld(program.source, self.context.sandbox) if program else driver

    async def _first_draft(self) -> Draft:
        plan = await evolve(self.context, self.address, self.request, self.memory, self.checks)
        if not isinstance(plan, Blueprint):
            return Draft(plan)
        self._workspace = Workspace(self.context, self.request, plan, self.memory, self.checks)
        return await self._workspace.write(self._address_of(1), plan.design)

    async def _repair(self, draft: Draft) -> Draft:
        """Return the next draft: a new difficulty after a failed screening, or new code after a failed audit."""
        last, address = self.attempts[-1], self._address_of(len(self.attempts) + 1)
        evidence = Evidence(
            await self.last_screening(), self.context.project.authoring.evidence_chars // 4, exact=True
        ).text
        if (self._workspace is None or not last.failed) and (
            design := await self._move(address, draft.design, evidence)
        ):
            return replace(draft, design=design)
        if self._workspace is None:
            raise NoWorld(f"{last.problem}, and no setting is left to try")
        return await self._workspace.write(address, draft.design, self.attempts, evidence)

    async def _move(self, address: Address, design: Design, screening: str) -> Design | None:
        """Choose an untried design that differs from this one on a single axis. Return None if there is none."""
        last = self.attempts[-1]
        same_code = [attempt for attempt in self.attempts if attempt.program == last.program]
        tried = [attempt.design for attempt in same_code]
        all_won = last.screening_wins == len(last.cases[: self.checks.screening])
        directions: list[Direction] = ["easier"] if last.screening_wins == 0 else ["harder"] if all_won else _EITHER
        moves = {
            move.change_from(design): move
            for direction in directions
            for move in design.moves(direction)
            # The easiest design is left out, since it has no easier one as its control.
            if move.settings not in tried and move.moves("easier")
        }
        if len(moves) < 2:
            return next(iter(moves.values()), None)
        prompt = render(__package__, "move", attempts=same_code, axes=design.axes, screening=screening, moves=moves)
        if (answer := await self.context.authors.ask(address, "author", prompt, MovePick.within(moves=moves))) is None:
            raise NoWorld("the author gave no usable repair")
        return moves[answer.move]

    async def _try(self, address: Address, draft: Draft) -> Attempt:
        attempt = await self._audit(draft)
        if attempt.problem is None:
            try:
                attempt = await self._screen(address, attempt)
            except TechnicalFailure as failure:
                attempt = attempt.with_audits(Audit(name="runs", problem=str(failure)))
        if attempt.problem is None and self._workspace and self.checks.review:
            review = await self._workspace.review(address, attempt, await self._screening(address, attempt))
            attempt = attempt.with_audits(review)
        if attempt.problem and draft.program and draft.program.trial.strip():
            printed = await CodedWorld(draft.program.source, self.context.sandbox).trial(draft.program.trial)
            attempt = attempt.model_copy(update={"printed": clip(printed, _PRINTED_CHARS)})
        return attempt

    async def _audit(self, draft: Draft) -> Attempt:
        # One seed for all attempts, so that a repair meets the very instances that failed.
        seed = seed_for(self.context.project.seed, self.address)
        driver = self.context.environments.of(self.request.task)
        found = await Auditor(self._environment(draft.program), driver, seed, self.checks.shortcuts).audit(draft.design)
        attempt = Attempt(node=self.request.node, task=self.request.task.id, design=draft.design.settings, audits=())
        if draft.program is None:
            return attempt.with_audits(*found.audits)
        attempt = attempt.model_copy(
            update={"program": draft.program, "plays": found.plays, "openings": found.openings}
        )
        learnt = await audit_rules(self.memory.rules, attempt, self.context.sandbox) if found.plays else []
        tools = audit_tools(self.request.action_schema, found.plays) if self.checks.faithful else []
        return attempt.with_audits(*found.audits, *tools, *audit_scope(self.attempts, attempt), *learnt)

    async def _screen(self, address: Address, attempt: Attempt) -> Attempt:
        environment = self._environment(attempt.program)
        world = await environment.materialize(attempt.design)
        cases = await self._cases(environment, world, seed_for(self.context.project.seed, address))
        if len(cases) <= SCREENING_EPISODES:
            return attempt.model_copy(update={"problem": "it has too few instances outside the gate and test pools"})
        attempt = attempt.model_copy(update={"world": world, "cases": cases})
        episodes = await self._screening(address, attempt)
        if broken := [episode.reason for episode in episodes if not episode.scored]:
            raise TechnicalFailure(broken[0])
        wins = sum(episode.won for episode in episodes)
        too = {0: "hard", len(episodes): "easy"}.get(wins)
        problem = too and f"it is too {too}: the agent won {wins} of {len(episodes)} in screening"
        return attempt.model_copy(update={"screening_wins": wins, "problem": problem})

    async def _screening(self, address: Address, attempt: Attempt) -> list[Episode]:
        return await self.play(address, attempt, attempt.cases[: self.checks.screening], self.request.harness)

    async def _cases(self, environment: Playable, world: JsonObject, seed: int) -> tuple[Case, ...]:
        wanted = self.checks.screening + self.context.project.training.episodes * (1 + self.checks.validation)
        found: dict[str, Case] = {}
        for instance in await environment.manifest(world, 5 * wanted, seed):
            case = await environment.case(world, instance)
            if case.id not in self.sealed:
                found.setdefault(case.id, case)
            if len(found) == wanted:
                break
        return tuple(found.values())
