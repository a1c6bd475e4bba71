"""The Evolver designs a world that isolates a node's capability."""

from dataclasses import dataclass
from typing import Any

from trinity.core.driver import Axis
from trinity.core.errors import TechnicalFailure
from trinity.core.files import PLAIN_NAME
from trinity.core.prompts import render
from trinity.core.schemas import list_of, object_of, one_of, text_of
from trinity.runtime.context import Context
from trinity.runtime.journal import Address
from trinity.stages.evidence import Evidence
from trinity.stages.train.worlds.attempts import NoWorld, Order
from trinity.stages.train.worlds.designs import Design
from trinity.stages.train.worlds.lore import SHOWN, Lore

IDEA_CHARS, _CONTRACT_CHARS = 2000, 4000


@dataclass(frozen=True)
class Blueprint:
    """The design of a world that is still to be written."""

    name: str
    idea: str
    design: Design
    #: The driver's `build_contract`.
    contract: str


async def evolve(context: Context, address: Address, order: Order, lore: Lore) -> Design | Blueprint:
    """Levels on the driver's own axes, or a new world. Raises NoWorld."""
    wanted, driver = context.project.training.worlds, context.environments.of(order.task)
    can_code = context.project.author_codes and wanted != "tuned"
    try:
        axes = await driver.axes() if order.task.replayable and wanted != "coded" else []
        contract = (await driver.build_contract())[:_CONTRACT_CHARS] if can_code else ""
    except TechnicalFailure as failure:
        raise NoWorld(str(failure)) from None
    if not axes and not can_code:
        replays = order.task.replayable
        raise NoWorld("the driver has no difficulty axes" if replays else "the task does not replay, so has no audit")
    if axes and not (can_code and await _prefers_code(context, address, order, axes, lore)):
        return await _tune(context, address, order, axes, lore)
    return await _draw(context, address, order, contract, lore)


async def _prefers_code(context: Context, address: Address, order: Order, axes: list[Axis], lore: Lore) -> bool:
    prompt = render(__package__, "kind", order=order, axes=axes, outcomes=lore.outcomes[-SHOWN:])
    schema = object_of(world=one_of(["tuned", "coded"]))
    return bool(await context.authors.ask(address.at(step="kind"), "author", prompt, schema) == {"world": "coded"})


async def _tune(context: Context, address: Address, order: Order, axes: list[Axis], lore: Lore) -> Design:
    own = [each for each in lore.outcomes if each.task == order.task.id and not each.coded]
    prompt = render(__package__, "tune", order=order, axes=axes, outcomes=own[-SHOWN:])
    # The easiest design can have no control. With one axis, the schema itself can rule it out.
    schema = object_of(**{axis.name: one_of(axis.levels[len(axes) == 1 :]) for axis in axes})
    if (settings := await context.authors.ask(address.at(world=1), "author", prompt, schema)) is None:
        raise NoWorld("the author gave no usable design")
    return Design(axes, settings)


async def _draw(context: Context, address: Address, order: Order, contract: str, lore: Lore) -> Blueprint:
    project = context.project
    evidence = Evidence(
        order.episodes, project.authoring.evidence_chars // 2, exact=True, images=project.images_for("author")
    )
    prompt = render(
        __package__,
        "design",
        order=order,
        actor=project.actor_label,
        contract=contract,
        evidence=evidence.text,
        outcomes=lore.outcomes[-SHOWN:],
        skills=lore.skills[-SHOWN:],
        idea_chars=IDEA_CHARS,
    )
    level: Any = {"type": "integer"}
    axis = object_of(name=text_of(40), description=text_of(300), levels=list_of(level, 3, 8), start=level)
    schema = object_of(name=text_of(40), idea=text_of(IDEA_CHARS), axes=list_of(axis, 1, 3))
    blueprint: Blueprint | None = await context.authors.ask(
        address.at(step="design"),
        "author",
        prompt,
        schema,
        images=evidence.images,
        read=lambda answer: _blueprint(answer, contract),
    )
    if blueprint is None:
        raise NoWorld("the author gave no usable design")
    return blueprint


def _blueprint(answer: Any, contract: str) -> Blueprint:
    names = [axis["name"] for axis in answer["axes"]]
    if not all(map(PLAIN_NAME.fullmatch, [answer["name"], *names])) or len(set(names)) < len(names):
        raise ValueError("the names must differ, start with a letter, and hold only a-z, 0-9 and _")
    for axis in answer["axes"]:
        if len(set(axis["levels"])) < len(axis["levels"]) or axis["start"] not in axis["levels"]:
            raise ValueError(f"the levels of {axis['name']} must differ, and its start must be one of them")
    axes = [Axis(name=axis["name"], levels=axis["levels"], description=axis["description"]) for axis in answer["axes"]]
    design = Design(axes, {axis["name"]: axis["start"] for axis in answer["axes"]})
    if not design.moves("easier"):
        raise ValueError("one axis at least must start above its first level, so that an easier control exists")
    return Blueprint(answer["name"], answer["idea"], design, contract)
