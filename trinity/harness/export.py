"""An export: trained harnesses, and all that is needed to route among them, in a folder of their own."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from trinity.config.task import AgentConfig
from trinity.core.data import JsonObject, Record, readable
from trinity.core.errors import BadInput
from trinity.core.files import read_typed, read_versioned, write_whole
from trinity.harness.module import Module, module_files
from trinity.harness.router import NONE, Candidate, RouterSettings, Routing

FILE_NAME = "export.json"


class KnownTask(Record):
    description: str
    agent: AgentConfig
    #: The hash of the harness that the router chose. None if the run was not routed.
    harness: str | None = None
    skill: str = ""


class LoggedCase(Record):
    """The fields that identify which case an imported log belongs to."""

    task: str
    #: The text of its first message, and the hashes of that message's images.
    text: str
    images: tuple[str, ...]
    instance: JsonObject


class Export(Record):
    version: Literal[1, 2] = 2
    release: str
    #: The actor that it was trained with. Loading the export does not start this model.
    actor: JsonObject
    #: For a task that is not in `tasks`.
    agent: AgentConfig
    routing: Routing
    tasks: dict[str, KnownTask]
    #: The cases that training could have seen, by their pool, and those that were tested.
    trained_on: dict[str, Literal["practice", "gate", "world"]]
    tested_on: tuple[str, ...]
    #: The logs that authors could read. None in format 1, which does not say.
    logged: tuple[LoggedCase, ...] | None = Field(default=None, exclude_if=lambda logs: logs is None)
    #: None is the defaults, as in format 1.
    router: RouterSettings | None = Field(default=None, exclude_if=lambda settings: settings is None)

    def routed(self, task_id: str) -> tuple[Candidate, str] | None:
        """The frozen choice for a task, and its skill."""
        known = self.tasks.get(task_id)
        chosen = [each for each in [*self.routing.candidates, NONE] if known and each.harness.id == known.harness]
        return (chosen[0], known.skill) if known and chosen else None

    def untested_with(self, model: str | None) -> str | None:
        """A warning, unless `model` is the actor that it was tested with."""
        tested = self.actor.get("model")
        return None if model == tested else f"The harness was tested with {tested}, and not with {model}."

    def modules(self) -> list[Module]:
        """The latest version of each module, marked as belonging to the export and not to a node."""
        every = [module for candidate in self.routing.candidates for module in candidate.harness.modules]
        latest = {module.id: module for module in sorted(every, key=lambda each: each.version)}
        return [module.model_copy(update={"node": "export"}) for module in latest.values()]

    def files(self) -> dict[str, bytes]:
        return module_files(candidate.harness for candidate in self.routing.candidates)


def write_export(export: Export, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already exists, and is left as it is. Choose a new folder.")
    for name, data in (export.files() | {FILE_NAME: readable(export)}).items():
        write_whole(folder / name, data)


def read_export(folder: Path) -> Export:
    if not (file := folder / FILE_NAME).is_file():
        raise BadInput(
            f"{folder} is not an export: it has no {FILE_NAME}. Make one with `trinity export RUN --out DIR`."
        )
    export = read_versioned(file, Export, "Export the run again.")
    for name, source in export.files().items():
        # An edit of the readable copy would otherwise be ignored in silence.
        if (folder / name).exists() and read_typed(folder / name).splitlines() != source.decode().splitlines():
            raise BadInput(
                f"{folder / name} is not the module that was trained. Undo the edit, or export the run again."
            )
    if lost := [name for name, task in export.tasks.items() if task.harness and export.routed(name) is None]:
        raise BadInput(f"{file}: the harness of {lost[0]} is not the one that was tested. Export the run again.")
    return export
