"""The Evolver designs a world that isolates a node's capability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from trinity.core.data import JsonObject, compact
from trinity.core.driver import Axis
from trinity.core.errors import TechnicalFailure
from trinity.core.files import PLAIN_NAME
from trinity.core.model import Address
from trinity.core.prompts import render
from trinity.models.structured import AuthorReply, choice_for_each, sized
from trinity.runtime.context import Context
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds.request import SHOWN, CreatorMemory, NoWorld, WorldChecks, WorldRequest

Direction = Literal["easier", "harder"]


@dataclass(frozen=True)
class Design:
    axes: Sequence[Axis]
    settings: JsonObject

    def moves(self, direction: Direction) -> list["Design"]:
        """Every design that differs from this one on a single axis, in the given direction, the nearest first."""
        found = []
        for axis in self.axes:
            here = self._place(axis)
            levels = list(axis.levels[:here])[::-1] if direction == "easier" else axis.levels[here + 1 :]
            found += [(distance, self._with(axis, level)) for distance, level in enumerate(levels)]
        return [design for _, design in sorted(found, key=lambda move: move[0])]

    def neighbour(self, axis: Axis) -> "Design":
        here = self._place(axis)
        return self._with(axis, axis.levels[here - 1 if here else 1])

    def change_from(self, other: "Design") -> str:
        changed = {name: level for name, level in self.settings.items() if level != other.settings[name]}
        return ", ".join(f"{name}={compact(level)}" for name, level in changed.items())

    def _place(self, axis: Axis) -> int:
        return axis.levels.index(self.settings[axis.name])

    def _with(self, axis: Axis, level: int | float | str | bool) -> "Design":
        return Design(self.axes, self.settings | {axis.name: level})


IDEA_CHARS, CONTRACT_CHARS = 2000, 4000


class WorldKind(AuthorReply):
    world: Literal["tuned", "coded"]


class DesignedAxis(AuthorReply):
    name: Annotated[str, sized(1, 40)]
    description: Annotated[str, sized(1, 300)]
    levels: Annotated[list[int], sized(3, 8)]
    start: int


class WorldDesign(AuthorReply):
    name: Annotated[str, sized(1, 40)]
    idea: Annotated[str, sized(1, IDEA_CHARS)]
    axes: Annotated[list[DesignedAxis], sized(1, 3)]


@dataclass(frozen=True)
class Blueprint:
    """The design of a world that is still to be written."""

    name: str
    idea: str
    design: Design
    #: The driver's `build_contract`.
    contract: str


async def evolve(
    context: Context, address: Address, request: WorldRequest, memory: CreatorMemory, checks: WorldChecks
) -> Design | Blueprint:
    """Choose levels on the driver's own axes, or design a new world to be coded. Raises NoWorld."""
    wanted, driver = context.project.training.worlds, context.environments.of(request.task)
    can_code = context.project.author_codes and wanted != "tuned"
    try:
        axes = await driver.axes() if request.task.replayable and wanted != "coded" else []
        contract = (await driver.build_contract())[:CONTRACT_CHARS] if can_code else ""
    except TechnicalFailure as failure:
        raise NoWorld(str(failure)) from None
    if not axes and not can_code:
        replays = request.task.replayable
        raise NoWorld("the driver has no difficulty axes" if replays else "the task does not replay, so has no audit")
    if axes and not (can_code and await _prefers_code(context, address, request, axes, memory)):
        return await _tune(context, address, request, axes, memory)
    return await _design_coded(context, address, request, contract, memory, checks)


async def _prefers_code(
    context: Context, address: Address, request: WorldRequest, axes: list[Axis], memory: CreatorMemory
) -> bool:
    prompt = render(__package__, "kind", order=request, axes=axes, outcomes=memory.outcomes[-SHOWN:])
    answer = await context.authors.ask(address.at(step="kind"), "author", prompt, WorldKind.within())
    return answer is not None and answer.world == "coded"


async def _tune(
    context: Context, address: Address, request: WorldRequest, axes: list[Axis], memory: CreatorMemory
) -> Design:
    own = [each for each in memory.outcomes if each.task == request.task.id and not each.coded]
    prompt = render(__package__, "tune", order=request, axes=axes, outcomes=own[-SHOWN:])
    # The easiest design has no easier one as its control. With one axis, the schema itself can rule it out.
    wanted = choice_for_each({axis.name: axis.levels[len(axes) == 1 :] for axis in axes})
    if (settings := await context.authors.ask(address.at(world=1), "author", prompt, wanted)) is None:
        raise NoWorld("the author gave no usable design")
    return Design(axes, settings)


async def _design_coded(
    context: Context, address: Address, request: WorldRequest, contract: str, memory: CreatorMemory, checks: WorldChecks
) -> Blueprint:
    project = context.project
    evidence = Evidence(
        request.episodes, project.authoring.evidence_chars // 2, exact=True, images=project.images_for("author")
    )
    prompt = render(
        __package__,
        "design",
        order=request,
        actor=project.actor_label,
        contract=contract,
        evidence=evidence.text,
        outcomes=memory.outcomes[-SHOWN:],
        skills=memory.skills[-SHOWN:],
        idea_chars=IDEA_CHARS,
        checks=checks,
    )
    wanted = WorldDesign.within().then(lambda answer: _blueprint(answer, contract))
    blueprint = await context.authors.ask(address.at(step="design"), "author", prompt, wanted, images=evidence.images)
    if blueprint is None:
        raise NoWorld("the author gave no usable design")
    return blueprint


def _blueprint(answer: WorldDesign, contract: str) -> Blueprint:
    names = [axis.name for axis in answer.axes]
    if not all(map(PLAIN_NAME.fullmatch, [answer.name, *names])) or len(set(names)) < len(names):
        raise ValueError("the names must differ, start with a letter, and hold only a-z, 0-9 and _")
    for axis in answer.axes:
        if len(set(axis.levels)) < len(axis.levels) or axis.start not in axis.levels:
            raise ValueError(f"the levels of {axis.name} must differ, and its start must be one of them")
    axes = [Axis(name=axis.name, levels=axis.levels, description=axis.description) for axis in answer.axes]
    design = Design(axes, {axis.name: axis.start for axis in answer.axes})
    if not design.moves("easier"):
        raise ValueError("one axis at least must start above its first level, so that an easier control exists")
    return Blueprint(answer.name, answer.idea, design, contract)
