"""The Creator tunes a world: design, audit, screen, and repair until it suits the agent."""

from collections.abc import Sequence, Set
from dataclasses import dataclass

from trinity.adapters.environment import Case
from trinity.config.project import Task
from trinity.core.concurrency import together
from trinity.core.data import JsonObject, Record, seed_for
from trinity.core.driver import Axis
from trinity.core.errors import TechnicalFailure
from trinity.core.prompts import render
from trinity.core.schemas import object_of, one_of
from trinity.harness.module import Harness
from trinity.runtime.context import Context
from trinity.runtime.episode import Episode
from trinity.runtime.journal import Address
from trinity.runtime.player import Match
from trinity.stages.analyse.capabilities import Capability
from trinity.stages.train.audits import Audit, audit
from trinity.stages.train.designs import Design, Direction

SCREENING_EPISODES = 3


class Attempt(Record):
    """One design, and how it fared."""

    node: str
    task: str
    design: JsonObject
    audits: tuple[Audit, ...]
    world: JsonObject | None = None
    #: The screening cases first, then those to train on.
    cases: tuple[Case, ...] = ()
    screening_wins: int | None = None
    #: None for a world that is fit to train in.
    problem: str | None = None


class NoWorld(Exception):
    """Says why. The node then learns from real practice episodes."""


@dataclass
class Creator:
    context: Context
    address: Address
    node: str
    capability: Capability | None
    task: Task
    harness: Harness
    #: Cases of the gate and test pools, which no world may show.
    sealed: Set[str]
    #: The node's earlier designs, each with whether what was learnt in it carried over to the real tasks.
    lessons: Sequence[tuple[JsonObject, bool]]

    async def build(self) -> Attempt:
        """Raises NoWorld."""
        most = self.context.project.training.world_attempts
        if not most or not self.task.replayable:
            raise NoWorld("the task does not replay, so no world can be audited" if most else "world_attempts is 0")
        attempts: list[Attempt] = []
        design = await self._design()
        while True:
            attempts.append(await self._try(self.address.at(world=len(attempts) + 1), design))
            if attempts[-1].problem is None:
                return attempts[-1]
            if len(attempts) == most:
                raise NoWorld(f"after {most} attempts, {attempts[-1].problem}")
            design = await self._repair(design, attempts)

    async def train_in(self, world: Attempt) -> list[Episode]:
        return await self._play(self.address.at(phase="training"), world.world, world.cases[SCREENING_EPISODES:])

    async def _design(self) -> Design:
        try:
            axes: list[Axis] = await self.context.environments.of(self.task).axes()
        except TechnicalFailure as failure:
            raise NoWorld(str(failure)) from None
        if not axes:
            raise NoWorld("the driver has no difficulty axes")
        prompt = render(
            __package__, "design", task=self.task, capability=self.capability, axes=axes, lessons=self.lessons
        )
        # The easiest design can have no control. With one axis, the schema itself can rule it out.
        schema = object_of(**{axis.name: one_of(axis.levels[len(axes) == 1 :]) for axis in axes})
        if (settings := await self.context.authors.ask(self.address.at(world=1), "author", prompt, schema)) is None:
            raise NoWorld("the author gave no usable design")
        return Design(axes, settings)

    async def _repair(self, design: Design, attempts: list[Attempt]) -> Design:
        """A repair is chosen among moves along one axis, so it cannot leave its scope."""
        last, tried = attempts[-1], [attempt.design for attempt in attempts]
        by_wins: dict[int | None, list[Direction]] = {0: ["easier"], SCREENING_EPISODES: ["harder"]}
        directions: list[Direction] = by_wins.get(last.screening_wins, ["easier", "harder"])
        moves = {
            move.change_from(design): move
            for direction in directions
            for move in design.moves(direction)
            # The easiest design of all could have no control.
            if move.settings not in tried and move.moves("easier")
        }
        if not moves:
            raise NoWorld(f"{last.problem}, and no setting is left to try")
        if len(moves) == 1:
            return next(iter(moves.values()))
        prompt = render(__package__, "repair", attempt=last, moves=moves)
        address = self.address.at(world=len(attempts) + 1)
        if (answer := await self.context.authors.ask(address, "author", prompt, object_of(move=one_of(moves)))) is None:
            raise NoWorld("the author gave no usable repair")
        return moves[answer["move"]]

    async def _try(self, address: Address, design: Design) -> Attempt:
        if recorded := self.context.journal.find("world", address):
            del recorded["address"]
            return Attempt.model_validate(recorded)
        seed = seed_for(self.context.project.seed, address)
        audits = await audit(self.context.environments.of(self.task), design, seed)
        attempt = Attempt(node=self.node, task=self.task.id, design=design.settings, audits=tuple(audits))
        failed = [f"the audit '{each.name}' failed: {each.problem}" for each in audits if each.problem]
        try:
            outcome = {"problem": "; ".join(failed)} if failed else await self._screen(address, design, seed)
        except TechnicalFailure as failure:
            outcome = {"problem": str(failure)}
        attempt = attempt.model_copy(update=outcome)
        await self.context.journal.record("world", address, attempt.as_json())
        return attempt

    async def _screen(self, address: Address, design: Design, seed: int) -> dict[str, object]:
        world = await self.context.environments.of(self.task).materialize(design.settings)
        cases = await self._cases(world, seed)
        if len(cases) <= SCREENING_EPISODES:
            return {"problem": "the world has too few instances outside the gate and test pools"}
        episodes = await self._play(address, world, cases[:SCREENING_EPISODES])
        if broken := [episode.reason for episode in episodes if not episode.scored]:
            raise TechnicalFailure(broken[0])
        wins = sum(episode.won for episode in episodes)
        too = {0: "hard", SCREENING_EPISODES: "easy"}.get(wins)
        problem = too and f"it is too {too}: the agent won {wins} of {SCREENING_EPISODES} in screening"
        return {"world": world, "cases": cases, "screening_wins": wins, "problem": problem}

    async def _cases(self, world: JsonObject, seed: int) -> tuple[Case, ...]:
        environment = self.context.environments.of(self.task)
        wanted = SCREENING_EPISODES + self.context.project.training.episodes
        found: dict[str, Case] = {}
        for instance in await environment.manifest(world, 5 * wanted, seed):
            case = await environment.case(world, instance)
            if case.id not in self.sealed:
                found.setdefault(case.id, case)
            if len(found) == wanted:
                break
        return tuple(found.values())

    async def _play(self, address: Address, world: JsonObject | None, cases: Sequence[Case]) -> list[Episode]:
        matches = (Match(self.task, "world", case, self.harness, world) for case in cases)
        return await together(self.context.player.play(address, match) for match in matches)
