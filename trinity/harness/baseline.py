"""What the user runs today, which the sealed test compares with: the harness of `start_from`, or the bare agent."""

from trinity.config.project import Project
from trinity.core.errors import BadInput
from trinity.harness.export import Export
from trinity.harness.module import Harness


def starting_from(project: Project, export: Export) -> Project:
    """Return the project with the export to start from, and with what that serves each task. Raises BadInput."""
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
    return project.with_given(export=project.given.export or export.as_json(), baselines=baselines)


def baseline_of(project: Project, task_id: str) -> Harness:
    return Harness.model_validate((project.given.baselines or {}).get(task_id, {}))
