"""A page's title: what was trained, and on which model. A run's folder is too often just called "run"."""

from datetime import datetime

from trinity.core.text import clip
from trinity.reports.diagnosis.prose import listed
from trinity.reports.sources import Source

_NAMED, _NAME_CHARS = 3, 40


def title_of(source: Source) -> str:
    if (project := source.project) is None:
        return source.name
    tasks = [clip(task.id, _NAME_CHARS) for task in project.tasks]
    if project.discover:
        subject = clip(project.discover.topic, 2 * _NAME_CHARS)
    elif source.is_optimized:
        subject = "Your agent"
    else:
        subject = listed(tasks if len(tasks) <= _NAMED else [*tasks[:2], f"{len(tasks) - 2} more tasks"])
    is_team = project.missing_actor or "profile" in source.stages
    return f"{subject}, with {f'a team of {len(project.members)}' if is_team else project.actor_label}"


def date_of(source: Source) -> str:
    """The day on which the run's latest stage began."""
    begun = [datetime.fromisoformat(stage.begin.at) for stage in source.stages.values() if stage.begin]
    return f"{max(begun).day} {max(begun):%B %Y}" if begun else ""
