"""The audits of a tuned world. The host executes each one; nothing is taken on an author's or a driver's word."""

from collections.abc import Sequence

from trinity.adapters.environment import Environment
from trinity.core.data import JsonObject, Record, canonical, digest
from trinity.core.driver import Route
from trinity.core.errors import TechnicalFailure
from trinity.core.schemas import violation
from trinity.stages.train.designs import Design

_INSTANCES, _LEAST_ROUTES, _MOST_ROUTES = 3, 3, 16


class Audit(Record):
    name: str
    #: None when it passed.
    problem: str | None


class Replay(Record):
    kind: str
    won: bool
    steps: int
    #: A hash of all that was observed.
    trace: str


async def audit(environment: Environment, design: Design, seed: int) -> list[Audit]:
    try:
        if objections := await environment.objections(design.settings):
            return [Audit(name="valid design", problem="; ".join(objections))]
        world, fingerprint = await environment.materialize(design.settings), await environment.describe()
        replays = await _replay_routes(environment, world, seed)
        stable = (
            replays == await _replay_routes(environment, world, seed) and fingerprint == await environment.describe()
        )
        return [
            *judge_routes(replays, environment.task.action_budget),
            Audit(name="stable fingerprint", problem=None if stable else "the same routes played differently twice"),
            Audit(name="one axis at a time", problem=await _tangled_axes(environment, design, world)),
            Audit(name="easier control", problem=await _missing_control(environment, design, seed)),
        ]
    except TechnicalFailure as failure:
        return [Audit(name="runs", problem=str(failure))]


def judge_routes(replays: Sequence[Replay], action_budget: int) -> list[Audit]:
    solutions, wrong, detours = (
        [each for each in replays if each.kind == kind] for kind in ("solution", "wrong", "detour")
    )
    if len(replays) < _LEAST_ROUTES or not solutions or not wrong:
        return [Audit(name="routes", problem="the driver must offer 3 routes or more, a solution and a wrong one too")]
    checks = {
        "solution wins": (
            all(each.won and each.steps <= action_budget for each in solutions),
            f"a solution does not win within {action_budget} actions",
        ),
        "wrong route loses": (not any(each.won for each in wrong), "a wrong route wins"),
    }
    if detours:  # A task of one step has none.
        checks["detour wins"] = (all(each.won for each in detours), "a detour loses")
    return [Audit(name=name, problem=None if passed else problem) for name, (passed, problem) in checks.items()]


async def _replay_routes(environment: Environment, world: JsonObject, seed: int) -> list[Replay]:
    instances = await environment.manifest(world, _INSTANCES, seed)
    routes = [(instance, route) for instance in instances for route in await environment.routes(world, instance)]
    return [await _replay(environment, world, instance, route) for instance, route in routes[:_MOST_ROUTES]]


async def _replay(environment: Environment, world: JsonObject, instance: JsonObject, route: Route) -> Replay:
    won = False
    async with environment.session(world, instance) as session:
        trace = [session.observation.as_json()]
        for action in route.actions:
            if problem := violation(action, session.action_schema):
                raise TechnicalFailure(f"a {route.kind} route holds an action that the actor cannot take: {problem}")
            receipt = await session.step(action)
            trace.append(receipt.as_json())
            won = receipt.success
            if receipt.done:
                break
    return Replay(kind=route.kind, won=won, steps=len(trace) - 1, trace=digest(trace))


async def _tangled_axes(environment: Environment, design: Design, world: JsonObject) -> str | None:
    """A step along an axis must change some of the world's options, and none that another axis changes."""
    moved_by: dict[str, str] = {}
    for axis in design.axes:
        other = await environment.materialize(design.neighbour(axis).settings)
        moved = sorted(key for key in {*world, *other} if canonical(world.get(key)) != canonical(other.get(key)))
        if not moved:
            return f"moving {axis.name} changes nothing"
        for key in moved:
            if moved_by.setdefault(key, axis.name) != axis.name:
                return f"both {moved_by[key]} and {axis.name} move {key}"
    return None


async def _missing_control(environment: Environment, design: Design, seed: int) -> str | None:
    for control in design.moves("easier"):
        if not await environment.objections(control.settings):
            replays = await _replay_routes(environment, await environment.materialize(control.settings), seed)
            if not any(each.problem for each in judge_routes(replays, environment.task.action_budget)):
                return None
    return "no easier world passes its routes, so this one has no control"
