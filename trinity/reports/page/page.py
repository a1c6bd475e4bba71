"""Putting the page together. The template escapes every value, and the viewer only ever sets text."""

import base64
import hashlib
from collections.abc import Sequence
from datetime import datetime
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from trinity import __version__
from trinity.core.notices import Notice, PageSection, PythonWording, Resource
from trinity.core.text import clip, counted
from trinity.ledger.run import STAGES
from trinity.reports import tables as team_tables
from trinity.reports import words
from trinity.reports.diagnosis import diagnose
from trinity.reports.metrics import metrics_of
from trinity.reports.page.changes import changes_of, own_parts_of
from trinity.reports.page.chart import chart_of, curve_of
from trinity.reports.page.episodes import viewer_of
from trinity.reports.page.training import (
    branches_of,
    candidate_diffs,
    candidates_of,
    histories_of,
    open_objections,
    worlds_of,
)
from trinity.reports.steps import Surface
from trinity.reports.usage import episode_costs
from trinity.reports.verified import VerifiedRun, verified_runs
from trinity.reports.words import listed, spans


class PageWording(PythonWording):
    """Words advice for someone who has only the page, since pages get shared."""

    at_hand: tuple[Resource, ...] = ()


def _sections(notice: Notice) -> list[str]:
    return [part.section for part in notice.parts if isinstance(part, PageSection)]


def page_of(folders: Sequence[Path], surface: Surface = "terminal") -> str:
    """`surface` is where its reader launches runs from."""
    assert __package__ is not None
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = ("points", "percent", "level", "gain", "gain_with_unit", "span", "lead", "pass_k", "dollars", "cost")
    templates.filters |= {
        name: getattr(words, name) for name in (*filters, "helpers", "race", "episode_figures", "world_cost")
    }
    templates.filters |= {"spans": spans, "worded": PageWording().of, "sections": _sections, "counted": counted}
    templates.filters |= {"claim": team_tables.claim, "price": team_tables.price}
    templates.filters["count"] = "{:,}".format
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script, style = (files(__package__).joinpath(f"templates/page.{kind}").read_text("utf-8") for kind in ("js", "css"))
    with verified_runs(folders) as given:
        # Only each folder's name: pages get shared, and the rest of the path is private. A form needs all of it.
        named = [VerifiedRun(Path(each.name).resolve().name, each.stages) for each in given]
        sources = given if surface == "form" else named
        parts = [_part(source, surface) for source in sources]
        return templates.get_template("page.html").render(
            parts=parts,
            together=metrics_of(sources) if len(sources) > 1 else None,
            stages=STAGES,
            release=__version__,
            script=script,
            style=style,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )


def _part(source: VerifiedRun, surface: Surface) -> dict[str, object]:
    metrics, candidates = metrics_of([source]), candidates_of(source)
    [run], own = metrics.runs, own_parts_of(source, candidates)
    return {
        "name": source.name,
        "title": title_of(source),
        "date": date_of(source),
        "metrics": metrics,
        "run": run,
        "diagnosis": diagnose(source, metrics, surface),
        "costs": episode_costs(source),
        "changes": changes_of(source, own, candidates),
        "has_own_proposer": bool(source.project and source.project.training.proposer),
        "heads": {name: stage.head for name, stage in source.stages.items()},
        "team_tables": [*team_tables.team_tables(run)],
        "branches": branches_of(source),
        "objections": open_objections(source),
        "chart": chart_of(curve_of(source), candidates, run),
        "diffs": candidate_diffs(source, candidates, own),
        "histories": histories_of(source),
        "worlds": worlds_of(source, run),
        "viewer": viewer_of(source),
    }


_NAMED, _NAME_CHARS = 3, 40


def title_of(source: VerifiedRun) -> str:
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


def date_of(source: VerifiedRun) -> str:
    """The day on which the run's latest stage began."""
    begun = [datetime.fromisoformat(stage.begin.at) for stage in source.stages.values() if stage.begin]
    return f"{max(begun).day} {max(begun):%B %Y}" if begun else ""
