"""An export is a folder with a run's trained harnesses, and all that is needed to choose among them."""

from collections.abc import Iterator, Mapping
from difflib import unified_diff
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from pydantic import Field

from trinity.config.model import ModelConfig
from trinity.config.project import Project
from trinity.config.task import AgentConfig
from trinity.core.data import JsonObject, Record, digest, readable
from trinity.core.errors import BadInput
from trinity.core.files import read_text_file, read_versioned, write_atomically
from trinity.core.notices import THIS_RUN, Command
from trinity.core.prompts import render
from trinity.core.statistics import Verdict
from trinity.core.text import column_name
from trinity.harness.agent import DEFAULT_SYSTEM_PROMPT
from trinity.harness.module import Harness, Module, module_files
from trinity.harness.router import NONE, Candidate, RouterSettings, Routing

FILE_NAME, DIFF_NAME = "export.json", "changes.diff"
HOW_TO_INSIST = "To go on all the same, pass force=True, or --force on the command line."


class SealedOutcome(Record):
    """What the sealed test found. The figures are on the task's own scale, which for wins runs from 0 to 1."""

    verdict: Verdict
    gain: float
    interval: tuple[float, float]


class KnownTask(Record):
    """A task that the export was trained or tested on."""

    description: str
    agent: AgentConfig
    #: The hash of the harness that the router chose. None if the run was not routed.
    harness: str | None = None
    skill: str = ""
    #: The model names of the user's own agent that mean the actor. None if they are unknown, and then all do.
    actor_names: tuple[str, ...] | None = Field(default=None, exclude_if=lambda names: names is None)
    #: Its names that had a table which the actor's service cannot stand in for, each with that table's model.
    other_models: dict[str, str] = Field(default_factory=dict, exclude_if=lambda models: not models)
    #: Whether the agent asked only for the actor in its test. Its trained calls then get the actor under any name.
    only_actor: bool = Field(default=False, exclude_if=lambda only: not only)
    #: By site, the agent's own descriptions of the tools and arguments that its harness rewords.
    own_descriptions: dict[int, dict[str, str]] = Field(default_factory=dict, exclude_if=lambda texts: not texts)
    #: None if it was not tested, and before format 3.
    tested: SealedOutcome | None = Field(default=None, exclude_if=lambda outcome: outcome is None)


class LoggedCase(Record):
    """The fields that identify which case an imported log belongs to."""

    task: str
    #: The text of its first message, and the hashes of that message's images.
    text: str
    images: tuple[str, ...]
    instance: JsonObject
    #: For a private log, a hash of its instance. Its text is then empty, and the instance keeps only its keys.
    hash: str | None = Field(default=None, exclude_if=lambda name: name is None)

    def names(self, instance: JsonObject) -> bool:
        """Whether the log has an instance, and this one agrees with it in every key."""
        keys = {*map(column_name, self.instance)}
        theirs = _labels_hash({key: value for key, value in instance.items() if column_name(key) in keys})
        return bool(keys) and theirs == (self.hash or _labels_hash(self.instance))

    def hashed(self) -> "LoggedCase":
        """Return a copy that still finds its case, but holds nothing of it."""
        hidden = {"text": "", "instance": dict.fromkeys(self.instance), "hash": _labels_hash(self.instance)}
        return self if self.hash else self.model_copy(update=hidden)


def _labels_hash(instance: JsonObject) -> str:
    return digest(sorted((column_name(key), str(value)) for key, value in instance.items()))


class Export(Record):
    version: Literal[1, 2, 3, 4, 5] = 5
    release: str
    #: The actor that it was trained with. Loading the export does not start this model.
    actor: JsonObject
    #: The further models that its harnesses call, by the names that they use. Each is described as `actor` is.
    members: dict[str, JsonObject] = Field(default_factory=dict, exclude_if=lambda members: not members)
    #: The agent's settings for a task that is not in `tasks`.
    agent: AgentConfig
    routing: Routing
    tasks: dict[str, KnownTask]
    #: The cases that training could have seen, by their pool, and those that were tested.
    trained_on: dict[str, Literal["practice", "gate", "world"]]
    tested_on: tuple[str, ...]
    #: The logs that authors could read. None in format 1, which does not say.
    logged: tuple[LoggedCase, ...] | None = Field(default=None, exclude_if=lambda logs: logs is None)
    #: None means the defaults, as in format 1.
    router: RouterSettings | None = Field(default=None, exclude_if=lambda settings: settings is None)
    #: Over all tasks. None if it was not tested, and before format 3.
    tested: SealedOutcome | None = Field(default=None, exclude_if=lambda outcome: outcome is None)

    def routed(self, task_id: str) -> tuple[Candidate, str] | None:
        """Return the harness that the run's router chose for a task, and its skill. None if it was not routed."""
        known = self.tasks.get(task_id)
        chosen = [each for each in [*self.routing.candidates, NONE] if known and each.harness.id == known.harness]
        return (chosen[0], known.skill) if known and chosen else None

    def served(self, task_id: str) -> Harness:
        """Return the harness for one of the export's tasks, with its skill. It is bare if none was chosen."""
        chosen, skill = self.routed(task_id) or (self.routing.settled_for(task_id) or NONE, "")
        return chosen.harness.with_skill(skill)

    def is_worse(self, task_id: str | None = None) -> bool:
        """Whether the sealed test found harm: over all tasks, or else in the one named."""
        outcomes = [self.tested, self.tasks[task_id].tested if task_id in self.tasks else None]
        return any(each and each.verdict == "worse" for each in outcomes)

    def require_not_worse(self, task_id: str | None = None) -> None:
        if self.is_worse(task_id):
            where = "" if self.is_worse() else f" at {task_id}"
            raise BadInput(f"The sealed test found that this harness makes the agent worse{where}. {HOW_TO_INSIST}")

    def require_tested_if_it_acts(self, model: str | None) -> None:
        """Refuse another model if a module or a member can answer in its place, since its own replies may be better."""
        harnesses = [candidate.harness for candidate in self.routing.candidates]
        acting = [f"module {each.id}" for harness in harnesses for each in harness.modules_at("decision", "reply")]
        acting += [f"member {name}" for name in self.members]
        if acting and (problem := self.untested_with(model)):
            raise BadInput(
                f"{problem} Its {acting[0]} answers in the model's place, which can harm another model. Test it "
                f"with `trinity evaluate`, and export that run. {HOW_TO_INSIST}"
            )

    def members_among(self, tables: Mapping[str, ModelConfig], *, force: bool = False) -> dict[str, ModelConfig]:
        """Find each member's table: one of the tested model, or with `force` one of its name. Raises BadInput."""
        found = {}
        for name, tested in self.members.items():
            named = [tables[name]] if name in tables else []
            same = [each for each in [*named, *tables.values()] if each.model == tested.get("model")]
            # Two tables of one model may differ in a setting, such as the effort.
            same.sort(key=lambda each: each.identity() != tested)
            if same or (named and force):
                found[name] = (same or named)[0]
            elif named:
                raise BadInput(
                    f"The harness was tested with {tested.get('model')} as its member {name}, and not with "
                    f"{named[0].model}. {HOW_TO_INSIST}"
                )
        if missing := [
            f"{each.get('provider')}:{each.get('model')}" for name, each in self.members.items() if name not in found
        ]:
            raise BadInput(
                f"The harness also calls {', '.join(missing)}. Give each in the argument models in Python, with "
                "--models to `trinity proxy`, or as a table under [models] in a project file."
            )
        return found

    def untested_with(self, model: str | None) -> str | None:
        """Return a warning, unless `model` is the actor that the export was tested with."""
        tested = self.actor.get("model")
        return None if model == tested else f"The harness was tested with {tested}, and not with {model}."

    def modules(self) -> list[Module]:
        """Return the latest version of each module, marked as belonging to the export and not to a node."""
        every = [module for candidate in self.routing.candidates for module in candidate.harness.modules]
        latest = {module.name: module for module in sorted(every, key=lambda each: each.version)}
        return [module.model_copy(update={"node": "export"}) for module in latest.values()]

    def files(self) -> dict[str, bytes]:
        return module_files(candidate.harness for candidate in self.routing.candidates)


def changes_diff(export: Export) -> str:
    """The export's changes to prompts and tool descriptions as a unified diff, with a file for each text."""
    code = sorted({each.name for task in export.tasks for each in export.served(task).modules if each.source})
    lines = [
        f"These modules run code, so merging this diff does not give the tested harness: {', '.join(code)}.\n"
        if code
        else "The harness calls other models, so merging this diff does not give the tested harness.\n"
        if any(export.served(task).uses_pool for task in export.tasks)
        else "The harness is only text. With this diff merged, the agent needs no proxy.\n"
    ]
    for task in export.tasks:
        folder = f"{quote(task, safe='')}/" if len(export.tasks) > 1 else ""
        for name, old, new in _changed_texts(export.served(task), export.tasks[task]):
            before, after = ([f"{line}\n" for line in text.split("\n")] if text else [] for text in (old, new))
            lines += unified_diff(before, after, f"a/{folder}{name}" if old else "/dev/null", f"b/{folder}{name}")
    return "".join(lines)


def _changed_texts(harness: Harness, task: KnownTask) -> Iterator[tuple[str, str, str]]:
    """Each text's file name, the text as the agent sends it, and the text as the model gets it."""
    templates = {site.number: "" if site.in_message else site.template.text for site in harness.sites}
    configured = DEFAULT_SYSTEM_PROMPT if task.agent.system_prompt is None else task.agent.system_prompt
    for number in harness.site_numbers:
        site = harness.at_site(number)
        own = templates.get(number, configured) if site.own_prompt is None else site.own_prompt
        prompts = [module.prompt for module in site.modules if module.prompt]
        sent = render(__package__, "system", own=site.system_for(own), prompts=prompts, tools={})
        yield f"site-{number}/system_prompt.txt", own, own if sent == own.strip() else sent
        for name, text in site.tool_descriptions.items():
            old = task.own_descriptions.get(number, {}).get(name, "")
            yield f"site-{number}/tools/{quote(name, safe='')}.txt", old, text


def write_export(export: Export, folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already exists, and is left as it is. Choose a new folder.")
    for name, data in (
        export.files() | {DIFF_NAME: changes_diff(export).encode(), FILE_NAME: readable(export)}
    ).items():
        write_atomically(folder / name, data)


def read_export(folder: Path) -> Export:
    if not (file := folder / FILE_NAME).is_file():
        raise BadInput(
            f"{folder} is not an export: it has no {FILE_NAME}. Make one with ",
            Command("export", THIS_RUN, out="DIR"),
            ".",
        )
    export = read_versioned(file, Export, "Export the run again.")
    for name, source in export.files().items():
        # An edit of the readable copy would otherwise be silently ignored.
        if (folder / name).exists() and read_text_file(folder / name).splitlines() != source.decode().splitlines():
            raise BadInput(
                f"{folder / name} is not the module that was trained. Undo the edit, or export the run again."
            )
    if lost := [name for name, task in export.tasks.items() if task.harness and export.routed(name) is None]:
        raise BadInput(f"{file}: the harness of {lost[0]} is not the one that was tested. Export the run again.")
    return export


def with_members(project: Project, export: Export) -> Project:
    """Give the project a table under each name that the export's harnesses call. Raises BadInput.

    A table of that name may hold another model than the tested one, since a run tests it anew.
    """
    members = export.members_among(project.models, force=True)
    if not (added := {name: config for name, config in members.items() if name not in project.models}):
        return project
    roles = project.roles.model_copy(update={"actor": project.model_name("actor")})
    return project.model_copy(update={"models": project.models | added, "roles": roles})


def starting_from(project: Project, export: Export) -> Project:
    """Give the project an export to start from, whose harnesses become its tasks' baselines. Raises BadInput."""
    # A harness that tested worse is not served.
    served = {task: export.served(task) for task in export.tasks if not export.is_worse(task)}
    if len(export.tasks) == len(project.tasks) == 1:  # The one task may have a new name.
        served = dict(zip([project.tasks[0].id], served.values(), strict=False))
    private = [task.id for task in project.tasks if task.is_private]
    if private and any(candidate.harness.examples for candidate in export.routing.candidates):
        raise BadInput(
            f"training.start_from: that export holds cases, and shows them in other requests, which {private[0]} does "
            "not allow. Set examples = true for the task (examples=True in Python), or start from nothing."
        )
    baselines = {task: harness.as_json() for task, harness in served.items() if not harness.is_bare}
    return with_members(project, export).with_given(
        export=project.given.export or export.as_json(), baselines=baselines
    )


def baseline_of(project: Project, task_id: str) -> Harness:
    """Return what the user runs today, which the sealed test compares with. Without `start_from` it is bare."""
    return Harness.model_validate((project.given.baselines or {}).get(task_id, {}))
