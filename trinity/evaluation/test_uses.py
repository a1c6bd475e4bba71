"""The record of which test cases were used. A test that is repeated after any change is no longer sealed."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Literal

from pydantic import Field

from trinity.config.plan import Plan
from trinity.config.project import Project
from trinity.core.data import Record, digest
from trinity.harness.export import Export
from trinity.harness.router import Routing
from trinity.runtime.context import Context

#: In the project's folder, since separate runs know nothing of each other.
FILE_NAME = "test-looks.jsonl"


class SealedTestUse(Record):
    version: Literal[1, 2] = 2
    #: A hash of the harnesses, or of the team, that were tested.
    training: str
    #: A hash of all else that decides the result. None where that is not known, as in format 1.
    setup: str | None = None
    cases: tuple[str, ...]
    #: How many of the cases had been tested before in a set-up that is not known, and how many in another.
    repeated: int = 0
    retrained: int = 0
    #: How many different tests have been taken on mostly these cases, this one included.
    looks: int = Field(default=1, exclude_if=lambda count: count == 1)

    def differs_from(self, other: "SealedTestUse") -> bool:
        return self.training != other.training or len({self.setup, other.setup} - {None}) > 1


def training_of(routing: Routing) -> str:
    return digest(sorted(candidate.harness.id for candidate in routing.candidates))[:16]


def setup_of(
    project: Project,
    plans: Sequence[Plan] = (),
    played: Mapping[str, str | None] | None = None,
    own_agent: str | None = None,
) -> str:
    """Hash the test's set-up. `played` gives the hash of each planned task's harness with its skill."""
    tasks = [task.model_dump(exclude={"public_task", "preparation_worlds"}) for plan in plans for task in plan.tasks]
    agents: dict[str, list[object]] = {
        task.id: [project.agent_for(task).as_json(), task.action_budget] for task in project.tasks
    }
    # These count only where they are set, so that the hashes of earlier tests still hold.
    for task in project.tasks:
        agents[task.id] += [task.graded_range, task.trials] if task.graded_range or task.trials > 1 else []
    models = [] if project.missing_actor else [project.model_for(role).identity() for role in ("actor", "environment")]
    # A test that is made longer until it shows a gain is a second look too.
    return digest([tasks, played, agents, models, project.evaluation.instances, *filter(None, [own_agent])])[:16]


async def record_test_use(context: Context, test_use: SealedTestUse) -> int:
    """Return which look at these cases it is, from 1."""
    if context.journal.replaying:
        return int((context.journal.find("look", context.address) or {}).get("looks", 1))
    test_use = await context.journal.once("look", context.address, SealedTestUse, partial(_compare, context, test_use))
    if test_use.retrained:
        corrected = f", so the interval and the verdict allow for {test_use.looks}" * (test_use.looks > 1)
        await context.warn(
            context.address.at(pool="test"),
            f"{test_use.retrained} of the {len(test_use.cases)} test cases were looked at before, with other training, "
            "skills, plans, prompts, models or numbers of cases. A gain that is picked from several looks is "
            f"overstated{corrected}. Change `seed` for a fresh test.",
        )
    elif test_use.repeated:
        text = f"{test_use.repeated} of the {len(test_use.cases)} cases were tested before. Change `seed` for new ones."
        await context.warn(context.address.at(pool="test"), text)
    return test_use.looks


async def _compare(context: Context, test_use: SealedTestUse) -> SealedTestUse:
    file, earlier = context.environments.folder / FILE_NAME, []
    if given := context.project.given.export:
        export = Export.model_validate(given)
        earlier.append(SealedTestUse(training=training_of(export.routing), cases=export.tested_on))
    try:
        with file.open("a+", encoding="utf-8", errors="replace") as log:
            log.seek(0)
            for line in (lines := log.readlines()):
                with contextlib.suppress(ValueError):  # A line that a kill cut short.
                    earlier.append(SealedTestUse.model_validate_json(line))
            if (entry := test_use.model_dump_json(exclude={"repeated", "retrained"}) + "\n") not in lines:
                log.write(entry if not lines or lines[-1].endswith("\n") else f"\n{entry}")
    except OSError as error:
        problem = f"{FILE_NAME} cannot be written in the project's folder ({error.strerror})"
        await context.warn(context.address.at(file=FILE_NAME), f"{problem}, so a second look would go unnoticed.")
    # An evaluation is meant for new cases, so there even an identical test gets a warning.
    seen = {case for each in earlier if each.setup is None or context.address == "evaluate" for case in each.cases}
    otherwise = {case for each in earlier if each.differs_from(test_use) for case in each.cases}
    cases = {*test_use.cases}
    others = {
        (each.training, each.setup)
        for each in earlier
        if each.differs_from(test_use) and 2 * len(cases & {*each.cases}) >= min(len(cases), len(each.cases)) > 0
    }
    # An export's own test stands in the file too, where it has its set-up.
    others -= {(training, None) for training, setup in others if setup is not None}
    counts = {"repeated": len(seen & cases), "retrained": len(otherwise & cases), "looks": 1 + len(others)}
    return test_use.model_copy(update=counts)
