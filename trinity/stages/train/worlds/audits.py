"""The audits of tuned and coded worlds. The host plays each one itself, and trusts neither author nor driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import JsonValue

from trinity.adapters.coded import CodedWorld, InvalidWorldOutput, WorldTimeout
from trinity.adapters.environment import Environment
from trinity.adapters.playable import Playable
from trinity.core.data import JsonObject, Record, canonical, digest, legible
from trinity.core.errors import TechnicalFailure
from trinity.core.text import clip
from trinity.core.tools import tools_in
from trinity.ledger.records.training import Audit, PlayedRoute, WorldAttempt
from trinity.stages.train.worlds.evolver import Design
from trinity.stages.train.worlds.plays import (
    BLIND_INSTANCES,
    IllegalRoute,
    Traced,
    blind_winner,
    constant_policies,
    follow,
    leak,
    random_policies,
)

_INSTANCES, _LEAST_ROUTES, _MOST_ROUTES = 3, 3, 16
#: How many solutions are compared with each other, and how many of them must differ.
_SAMPLE, _LEAST_DISTINCT = 12, 6
#: The audit that each kind of failure is reported under.
_FAULTS = {WorldTimeout: "answers in time", InvalidWorldOutput: "valid receipts", IllegalRoute: "legal routes"}

_SCOPE = "repair in scope"
_KEEP_OPENINGS = "Each seed must open with the same observation and action schema as before."
_KEEP_SOLUTIONS = "Each seed must keep the same solution as before."


class Findings(Record):
    audits: tuple[Audit, ...]
    plays: tuple[PlayedRoute, ...] = ()
    #: A hash of the routes' first observations, which shows what a repair has changed.
    openings: str | None = None


@dataclass(frozen=True)
class Auditor:
    environment: Playable
    #: The real task's environment. For a tuned world it is the same as `environment`.
    driver: Environment
    seed: int
    #: Also look for ways to win without the capability, which the published method does not.
    finds_shortcuts: bool = True

    async def audit(self, design: Design) -> Findings:
        try:
            if objections := await self.environment.objections(design.settings):
                return Findings(audits=(Audit(name="valid design", problem="; ".join(objections)),))
            return await self._audit(design, await self.environment.materialize(design.settings))
        except TechnicalFailure as failure:
            return Findings(audits=(Audit(name=_FAULTS.get(type(failure), "runs"), problem=str(failure)),))

    async def _audit(self, design: Design, world: JsonObject) -> Findings:
        fingerprint = await self.environment.fingerprint()
        traced = await self._routes(world)
        plays = tuple(each.play for each in traced)
        problems = self._judge(plays)
        if traced != await self._routes(world):
            problems["same seed replays"] = "the same seeds and routes played differently a second time"
        # The other audits need valid routes, and without them would only repeat the same problem.
        if not any(problems.values()):
            problems["same seed replays"] = None
            problems["one axis at a time"] = await self._axis_problem(design, world)
            problems["easier control"] = await self._missing_control(design)
            problems |= await self._shortcuts(world) if self.finds_shortcuts else {}
            options = self.driver.task.options if self._coded else world
            objections = await self.driver.inspect(options, [play.as_json() for play in plays])
            problems["driver's inspection"] = "; ".join(objections) or None
        stable = fingerprint == await self.environment.fingerprint()
        problems["stable fingerprint"] = None if stable else "the fingerprint changed while the world was played"
        audits = tuple(Audit(name=name, problem=problem and clip(problem, 600)) for name, problem in problems.items())
        return Findings(audits=audits, plays=plays, openings=digest(sorted({each.opening for each in traced})))

    @property
    def _coded(self) -> bool:
        return isinstance(self.environment, CodedWorld)

    def _judge(self, plays: Sequence[PlayedRoute]) -> dict[str, str | None]:
        return judge_routes(plays, self.driver.task.action_budget, needs_detour=self._coded)

    async def _routes(self, world: JsonObject, count: int = _INSTANCES, kind: str | None = None) -> list[Traced]:
        instances = await self.environment.manifest(world, count, self.seed)
        offered = [(each, route) for each in instances for route in await self.environment.routes(world, each)]
        chosen = [(each, route) for each, route in offered if kind in (None, route.kind)][:_MOST_ROUTES]
        return [await follow(self.environment, world, each, route) for each, route in chosen]

    async def _axis_problem(self, design: Design, world: JsonObject) -> str | None:
        """Describe an axis whose step changes nothing, or changes an option that another axis changes too."""
        moved_by: dict[str, str] = {}
        for axis in design.axes:
            other = await self.environment.materialize(design.neighbour(axis).settings)
            moved = sorted(key for key in {*world, *other} if canonical(world.get(key)) != canonical(other.get(key)))
            if not moved or (self._coded and await self._sample(world) == await self._sample(other)):
                return f"moving {axis.name} changes nothing"
            for key in moved:
                if moved_by.setdefault(key, axis.name) != axis.name:
                    return f"both {moved_by[key]} and {axis.name} move {key}"
        return None

    async def _sample(self, world: JsonObject) -> list[Traced]:
        return await self._routes(world, _SAMPLE, "solution")

    async def _missing_control(self, design: Design) -> str | None:
        """Return a problem unless some world that is easier on one axis passes its routes too."""
        why = ""
        for control in design.moves("easier"):
            if not await self.environment.objections(control.settings):
                traced = await self._routes(await self.environment.materialize(control.settings))
                if not (problems := [*filter(None, self._judge([each.play for each in traced]).values())]):
                    return None
                why = why or f" (at {control.change_from(design)}, {problems[0]})"
        return f"no easier world passes its routes, so this one has no control{why}"

    async def _shortcuts(self, world: JsonObject) -> dict[str, str | None]:
        sample = await self._sample(world)
        solutions = [each.play for each in sample]
        distinct = len({(each.opening, canonical([step.action for step in each.play.steps])) for each in sample})
        alike = f"{len(sample)} seeds give only {distinct} different openings and solutions"
        problems = {"different seeds differ": alike if distinct < min(_LEAST_DISTINCT, len(sample)) else None}
        instances = await self.environment.manifest(world, BLIND_INSTANCES, self.seed + 1)
        winner = partial(blind_winner, self.environment, world, instances, self.driver.task.action_budget)
        problems["random policy rarely wins"] = await winner(random_policies(self.seed))
        problems["constant policy rarely wins"] = await winner(constant_policies(solutions))
        return problems | {"no leak": leak(solutions)}


def judge_routes(plays: Sequence[PlayedRoute], action_budget: int, *, needs_detour: bool) -> dict[str, str | None]:
    """Check that solutions and detours win and wrong routes lose. Return each audit's problem, or None."""
    solutions, wrong, detours = (
        [each for each in plays if each.kind == kind] for kind in ("solution", "wrong", "detour")
    )
    if len(plays) < _LEAST_ROUTES or not solutions or not wrong:
        return {"routes": "there must be 3 routes or more, a solution and a wrong one among them"}
    late = [each for each in solutions if not each.won or len(each.steps) > action_budget]
    problems = {
        "solution wins": _describe_first(late, f"does not win within {action_budget} actions"),
        "wrong route loses": _describe_first([each for each in wrong if each.won], "wins"),
    }
    if detours:
        straight = [each for each in detours if any(each.steps == other.steps for other in solutions)]
        lost = _describe_first([each for each in detours if not each.won], "loses")
        problems["detour wins"] = lost or _describe_first(straight if needs_detour else [], "is the solution itself")
    elif needs_detour and any(len(each.steps) > 1 for each in solutions):  # A task of one step has none.
        problems["detour wins"] = "a world of several steps must offer a detour"
    return problems


def audit_tools(real: JsonObject, plays: Sequence[PlayedRoute]) -> list[Audit]:
    """Check that a world for a task with tools offers some of them, and no others."""
    if not (names := {tool.name for tool in tools_in(real)[0]}) or not plays:
        return []
    offered = {tool.name for play in plays for step in play.steps for tool in tools_in(step.action_schema)[0]}
    problem = f"it offers {', '.join(sorted(offered)) or 'no tool'}, and the task has {', '.join(sorted(names))}"
    return [Audit(name="the task's tools", problem=None if offered and offered <= names else problem)]


def _describe_first(plays: Sequence[PlayedRoute], what: str) -> str | None:
    if not plays:
        return None
    actions = clip(legible([step.action for step in plays[0].steps]), 200)
    return f"the {plays[0].kind} route {actions} on {clip(legible(plays[0].instance), 100)} {what}"


def scope_of(earlier: Sequence[WorldAttempt]) -> tuple[WorldAttempt, str] | None:
    """Return the version that is being repaired and what its repair must keep, or None if anything may change."""
    base = next((attempt for attempt in reversed(earlier) if attempt.openings and _SCOPE not in attempt.failed), None)
    if base is None or not base.failed:
        return None
    if base.failed <= {"wrong route loses", "detour wins"}:
        return base, _KEEP_OPENINGS
    return (base, _KEEP_SOLUTIONS) if base.failed == {"no leak"} else None


def audit_scope(earlier: Sequence[WorldAttempt], repair: WorldAttempt) -> list[Audit]:
    """Check that a repair fixes what failed, and does not avoid an audit by becoming a different world."""
    if repair.openings is None or (scope := scope_of(earlier)) is None:
        return []
    base, rule = scope
    kept = base.openings == repair.openings if rule == _KEEP_OPENINGS else _solutions(base) == _solutions(repair)
    return [Audit(name=_SCOPE, problem=None if kept else f"it changed more than had failed. {rule}".removesuffix("."))]


def _solutions(attempt: WorldAttempt) -> list[list[JsonValue]]:
    return [[step.action for step in play.steps] for play in attempt.plays if play.kind == "solution"]
