"""The HTML report, put together. The template escapes every value, and the viewer only ever sets text."""

import base64
import hashlib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

from jinja2 import Environment, PackageLoader, StrictUndefined

from trinity import __version__
from trinity.core.data import Record, legible
from trinity.core.notices import PythonWording, Resource
from trinity.core.text import clip, counted
from trinity.ledger.reader import reading
from trinity.ledger.records.discovery import search_status_of
from trinity.ledger.records.results import TaskResult
from trinity.ledger.records.training import CandidateReport, CaseBatch, WorldAttempt
from trinity.reports import live, tables, words
from trinity.reports.diagnosis import diagnose
from trinity.reports.metrics import metrics_of
from trinity.reports.page.changes import delivered_parts, own_parts_of, tried_changes
from trinity.reports.page.chart import chart_of
from trinity.reports.page.episodes import data_urls, viewer_of, world_samples
from trinity.reports.page.frontier import frontier_of
from trinity.reports.page.tree import failures_at, places_of
from trinity.reports.steps import FrontEnd
from trinity.reports.training import WorldFigures
from trinity.reports.usage import episode_costs
from trinity.reports.verified import VerifiedRun, made_by_optimize, verified_runs

R = TypeVar("R", bound=Record)

_TASKS_NAMED, _NAME_CHARS = 3, 40


class PageWording(PythonWording):
    """Words advice for someone who has only the page, since pages get shared."""

    at_hand: tuple[Resource, ...] = ()


@dataclass
class WorldCard:
    #: From 1. Links to it go by this.
    number: int
    #: The text that the addresses of its episodes hold.
    scope: str
    node: str
    task: str
    name: str
    idea: str
    problem: str | None
    #: A tuned or a coded world has attempts, and generated cases come in batches.
    attempts: Sequence[WorldAttempt] = ()
    batches: Sequence[CaseBatch] = ()
    #: Only a search that is sealed has them.
    figures: WorldFigures | None = None


def page_of(folders: Sequence[Path], front_end: FrontEnd = "terminal") -> str:
    """`front_end` is where its reader launches runs from."""
    templates, script, style = _templates(), _asset("page.js"), _asset("page.css")
    with verified_runs(folders) as runs:
        # A page names only each run's folder, since the rest of the path is private. A form needs all of it.
        if front_end != "form":
            runs = [VerifiedRun(Path(each.name).resolve().name, each.stages) for each in runs]
        return templates.get_template("page.html").render(
            parts=[_part(run, front_end) for run in runs],
            together=metrics_of(runs) if len(runs) > 1 else None,
            release=__version__,
            script=script,
            style=style,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )


def live_page_of(recording: Path) -> str:
    metrics = live.live_metrics(recording)
    return _templates().get_template("live.html").render(metrics=metrics, live=live, style=_asset("page.css"))


def _asset(name: str) -> str:
    return files(__package__).joinpath(f"templates/{name}").read_text("utf-8")


def _templates() -> Environment:
    assert __package__ is not None
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"words": words, "tables": tables, "counted": counted, "worded": PageWording().of}
    templates.globals |= {"frontier_of": frontier_of, "places_of": places_of, "failures_at": failures_at}
    templates.filters |= {"count": "{:,}".format, "legible": legible}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return templates


def _part(run: VerifiedRun, front_end: FrontEnd) -> dict[str, object]:
    """All that the templates show of one run."""
    metrics = metrics_of([run])
    candidates = {each.number: each for _, each in run.training_events("candidate", CandidateReport)}
    [measured], own = metrics.runs, own_parts_of(run, candidates)
    tried = tried_changes(run, measured.search, candidates, own)
    worlds = _world_cards(run, measured.search.worlds if measured.search else [])
    search = search_status_of(run.stages.get("discover"))
    deciding = measured.deciding_version
    begun = [datetime.fromisoformat(stage.begin.at) for stage in run.stages.values() if stage.begin]
    return {
        "name": run.name,
        "title": _title(run),
        "date": f"{max(begun).day} {max(begun):%B %Y}" if begun else "",
        "metrics": metrics,
        "run": measured,
        "diagnosis": diagnose(run, metrics, front_end),
        "costs": (measured.versions[0].episode, deciding.episode) if deciding else episode_costs(run),
        "sites": {task: sites for task, sites in run.sites.items() if len(sites) > 1},
        "changes": delivered_parts(run, own, candidates, tried),
        "has_own_proposer": bool(run.project and run.project.training.proposer),
        "heads": {name: stage.head for name, stage in run.stages.items()},
        "team_tables": [*tables.team_tables(measured)],
        "analysis": run.analysis,
        "nodes": {node.id: node for node in run.analysis.nodes} if run.analysis else {},
        "harnesses": run.training.harnesses if run.training else {},
        "chart": chart_of(run, measured, candidates),
        "tried": tried,
        "worlds": worlds,
        "world_samples": world_samples(run, {each.scope: each.task for each in worlds if not each.problem}),
        "routing": run.routing,
        "routed": _routed(run),
        "router_images": _router_images(run),
        "discovered": search.library.tasks if search and search.library else (),
        "viewer": viewer_of(run),
    }


def _title(run: VerifiedRun) -> str:
    """What was trained, and on which model. A run's folder is too often just called "run"."""
    if (project := run.project) is None:
        return run.name
    tasks = [clip(task.id, _NAME_CHARS) for task in project.tasks]
    if project.discover:
        subject = clip(project.discover.topic, 2 * _NAME_CHARS)
    elif made_by_optimize(project):
        subject = "Your agent"
    else:
        subject = words.listed(tasks if len(tasks) <= _TASKS_NAMED else [*tasks[:2], f"{len(tasks) - 2} more tasks"])
    if project.given.versions:
        return f"{subject}, in {len(project.given.versions)} versions"
    is_team = project.missing_actor or "profile" in run.stages
    return f"{subject}, with {f'a team of {len(project.members)}' if is_team else project.actor_label}"


def _routed(run: VerifiedRun) -> list[TaskResult]:
    """The tested tasks for which the router had a choice, the unseen ones first."""
    if run.training is None or len(run.training.routing.candidates) < 2:
        return []
    unsettled = (task for task in run.results.tasks if task.task not in run.training.routing.settled)
    return sorted(unsettled, key=lambda task: task.cohort != "unseen")


def _router_images(run: VerifiedRun) -> dict[str, str]:
    if run.test is None:
        return {}
    with reading(run.test.folder) as ledger:
        return data_urls(ledger, (name for task in run.results.tasks if task.routing for name in task.routing.images))


def _world_cards(run: VerifiedRun, worlds: Sequence[WorldFigures]) -> list[WorldCard]:
    """A card for each of `worlds`. A run that has no such figures gets its cards from the tries at building them."""
    attempts, batches = _by_world(run, "world", WorldAttempt), _by_world(run, "cases", CaseBatch)
    cards = []
    for each in worlds:
        scope = f"/built={each.number}/"
        about = each.node, each.task, each.name or each.kind, each.idea, each.problem
        cards.append(WorldCard(each.number, scope, *about, attempts[scope], batches[scope], each))
    if cards:
        return cards
    for scope, own in attempts.items():
        last = own[-1]
        name, idea = (last.program.name, last.program.idea) if last.program else ("tuned", "")
        cards.append(WorldCard(len(cards) + 1, scope, last.node, last.task, name, idea, last.problem, attempts=own))
    for scope, versions in batches.items():
        batch = versions[-1]
        about = batch.node, batch.task, batch.name, batch.idea, batch.problem
        cards.append(WorldCard(len(cards) + 1, scope, *about, batches=versions))
    return cards


def _by_world(run: VerifiedRun, kind: str, shape: type[R]) -> dict[str, list[R]]:
    """Group events by their world's number, or where it has none, by the address that its attempts share."""
    found = defaultdict[str, list[R]](list)
    for address, event in run.training_events(kind, shape):
        number = re.search(r"/built=\d+/", address)
        found[number[0] if number else address.rpartition("/")[0] + "/"].append(event)
    return found
