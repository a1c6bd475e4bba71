"""The Evolver designs a world that isolates a node's capability."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple

from trinity.core.data import JsonObject, compact
from trinity.core.driver import Axis
from trinity.core.files import PLAIN_NAME
from trinity.ledger.records.training import WorldProgram
from trinity.models.structured import AuthorReply, choice_for_each, sized
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds.creator import SHOWN, CreatorMemory, NoWorld, WorldRequest

Direction = Literal["easier", "harder"]
IDEA_CHARS = 2000


@dataclass(frozen=True)
class Design:
    """One level on each of a world's axes of difficulty."""

    axes: Sequence[Axis]
    settings: JsonObject

    def moves(self, direction: Direction) -> list["Design"]:
        """Return every design that differs from this one on a single axis, in this direction, the nearest first."""
        found = []
        for axis in self.axes:
            here = self._place(axis)
            levels = list(axis.levels[:here])[::-1] if direction == "easier" else axis.levels[here + 1 :]
            found += [(distance, self._with(axis, level)) for distance, level in enumerate(levels)]
        return [design for _, design in sorted(found, key=lambda move: move[0])]

    def neighbour(self, axis: Axis) -> "Design":
        """Return the design that is one level easier on this axis, or one level harder if none is easier."""
        here = self._place(axis)
        return self._with(axis, axis.levels[here - 1 if here else 1])

    def change_from(self, other: "Design") -> str:
        changed = {name: level for name, level in self.settings.items() if level != other.settings[name]}
        return ", ".join(f"{name}={compact(level)}" for name, level in changed.items())

    def _place(self, axis: Axis) -> int:
        return axis.levels.index(self.settings[axis.name])

    def _with(self, axis: Axis, level: int | float | str | bool) -> "Design":
        return Design(self.axes, self.settings | {axis.name: level})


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


class Draft(NamedTuple):
    design: Design
    #: None for a tuned world. The Evolver leaves its source empty, for the Creator to write.
    program: WorldProgram | None = None


async def evolve(request: WorldRequest, memory: CreatorMemory) -> Draft:
    """Choose levels on the driver's own axes, or design a new world to be coded. Raises NoWorld."""
    project = request.context.project
    can_code = project.author_codes and project.training.worlds != "tuned"
    axes = await request.driver.axes() if request.task.replayable and project.training.worlds != "coded" else []
    if axes and not (can_code and await _prefers_code(request, axes, memory)):
        return await _design_tuned(request, axes, memory)
    if can_code:
        return await _design_coded(request, memory)
    if not request.task.replayable:
        raise NoWorld("the task does not replay, so has no audit")
    raise NoWorld("the driver has no difficulty axes")


async def _prefers_code(request: WorldRequest, axes: list[Axis], memory: CreatorMemory) -> bool:
    prompt = await request.render("kind", axes=axes, outcomes=memory.outcomes[-SHOWN:])
    answer = await request.context.authors.ask(request.address.at(step="kind"), "author", prompt, WorldKind.within())
    return answer is not None and answer.world == "coded"


async def _design_tuned(request: WorldRequest, axes: list[Axis], memory: CreatorMemory) -> Draft:
    own = [each for each in memory.outcomes if each.attempt.task == request.task.id and not each.attempt.program]
    prompt = await request.render("tune", axes=axes, outcomes=own[-SHOWN:])
    # The easiest design has no easier one as its control. With one axis, the schema itself can rule it out.
    wanted = choice_for_each({axis.name: axis.levels[1:] if len(axes) == 1 else axis.levels for axis in axes})
    return Draft(Design(axes, await request.ask(request.address.at(step="design"), prompt, wanted, "design")))


async def _design_coded(request: WorldRequest, memory: CreatorMemory) -> Draft:
    project = request.context.project
    chars = project.authoring.evidence_chars // 2
    evidence = Evidence(request.episodes, chars, exact=True, images=project.images_for("author"))
    learnt = {"outcomes": memory.outcomes[-SHOWN:], "skills": memory.skills[-SHOWN:]}
    prompt = await request.render("design", evidence=evidence.text, idea_chars=IDEA_CHARS, **learnt)
    wanted = WorldDesign.within().then(_checked)
    return await request.ask(request.address.at(step="design"), prompt, wanted, "design", images=evidence.images)


def _checked(answer: WorldDesign) -> Draft:
    """Raise ValueError for a fault that the schema cannot rule out, so that the author is asked again."""
    names = [axis.name for axis in answer.axes]
    if not all(map(PLAIN_NAME.fullmatch, [answer.name, *names])) or len(set(names)) < len(names):
        raise ValueError("the names must differ, start with a letter, and hold only a-z, 0-9 and _")
    for axis in answer.axes:
        if len(set(axis.levels)) < len(axis.levels) or axis.start not in axis.levels:
            raise ValueError(f"the levels of {axis.name} must differ, and its start must be one of them")
    axes = [Axis(name=axis.name, levels=axis.levels, description=axis.description) for axis in answer.axes]
    design = Design(axes, {axis.name: axis.start for axis in answer.axes})
    if not design.moves("easier"):
        raise ValueError("at least one axis must start above its first level, so that an easier control exists")
    return Draft(design, WorldProgram(name=answer.name, idea=answer.idea, source=""))
