"""A Conductor's workflow: three lists that say who works, on what, and which earlier steps each may see."""

import json
from collections.abc import Callable, Sequence
from typing import Self

from trinity.config.team import CONDUCTOR
from trinity.core.data import JsonObject, Record
from trinity.core.schemas import list_of, object_of, one_of, read_object, text_of

MOST_STEPS = 5


class Workflow(Record):
    workers: tuple[str, ...]
    #: An empty one is the request as it stands.
    subtasks: tuple[str, ...]
    #: Steps count from 1.
    access: tuple[tuple[int, ...], ...]

    @classmethod
    def of_one(cls, member: str) -> Self:
        return cls(workers=(member,), subtasks=("",), access=((),))

    @property
    def text(self) -> str:
        return json.dumps(self.as_json(), ensure_ascii=False)

    def answering(self) -> set[int]:
        """The steps whose output may become the answer: the last, and one that a conductor's step may keep."""
        found = [len(self.workers)]
        while self.workers[found[-1] - 1] == CONDUCTOR:
            found.append(max(self.access[found[-1] - 1]))
        return set(found)

    def needed(self) -> set[int]:
        """The steps that the answer rests on. Any other would be paid for and never read."""
        found = {len(self.workers)}
        for step in range(len(self.workers), 0, -1):
            found |= {*self.access[step - 1]} if step in found else set()
        return found


def workflow_schema(workers: Sequence[str], chars: int, least: int = 1) -> JsonObject:
    return object_of(
        workers=list_of(one_of(workers), least, MOST_STEPS),
        subtasks=list_of(text_of(chars, 0), least, MOST_STEPS),
        access=list_of(list_of(one_of(range(1, MOST_STEPS)), 0, MOST_STEPS - 1), least, MOST_STEPS),
    )


def read_workflow(text: str, schema: JsonObject, may_check: Callable[[str, str], bool]) -> Workflow:
    """Parse and check a workflow. Raises ValueError, saying why it is malformed."""
    workflow = Workflow.model_validate(read_object(text, schema))
    if not len(workflow.workers) == len(workflow.subtasks) == len(workflow.access):
        raise ValueError("the three lists must be equally long")
    for step, (worker, seen) in enumerate(zip(workflow.workers, workflow.access, strict=True), 1):
        if any(each >= step for each in seen):
            raise ValueError(f"step {step} may see only earlier steps")
        if worker == CONDUCTOR and not seen:
            raise ValueError(f"step {step} is the conductor's, so it must see an earlier step")
        builder = workflow.workers[max(seen) - 1] if seen else CONDUCTOR
        if CONDUCTOR not in (worker, builder) and not may_check(worker, builder):
            raise ValueError(f"in step {step}, {worker} would review the work of its own model")
    return workflow
