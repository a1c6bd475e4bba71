"""Putting the page together. The template escapes every value, and the viewer only ever sets text."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from trinity import __version__
from trinity.ledger.run import STAGES
from trinity.reports import team_tables, words
from trinity.reports.metrics import measure_sources
from trinity.reports.page.curve import curve_of
from trinity.reports.page.episodes import viewer_of
from trinity.reports.page.training import changes_of, histories_of, tree_of, worlds_of
from trinity.reports.sources import Source, opened


def page_of(folders: Sequence[Path]) -> str:
    assert __package__ is not None
    templates = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    filters = ("points", "percent", "level", "gain", "gain_with_unit", "span", "lead", "pass_k", "dollars", "cost")
    templates.filters |= {name: getattr(words, name) for name in (*filters, "helpers", "race")}
    templates.filters |= {"claim": team_tables.claim, "price": team_tables.price}
    templates.filters["count"] = "{:,}".format
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script, style = (files(__package__).joinpath(f"templates/page.{kind}").read_text("utf-8") for kind in ("js", "css"))
    with opened(folders) as sources:
        parts = [*map(_part, sources)]
        return templates.get_template("page.html").render(
            parts=parts,
            together=measure_sources(sources) if len(sources) > 1 else None,
            claims=words.CLAIMS,
            unproven="The harness is delivered, and its gain is unproven.",
            stages=STAGES,
            release=__version__,
            script=script,
            style=style,
            script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        )


def _part(source: Source) -> dict[str, object]:
    metrics = measure_sources([source])
    return {
        # Only the folder's name: pages get shared, and the rest of the path is private.
        "name": Path(source.name).resolve().name,
        "metrics": metrics,
        "run": metrics.runs[0],
        "skills": {task.task: task.skill for task in source.results.tasks if task.skill},
        "heads": {name: stage.head for name, stage in source.stages.items()},
        "team_tables": [*team_tables.team_tables(metrics.runs[0])],
        "tree": tree_of(source),
        "curve": curve_of(source),
        "histories": histories_of(source),
        "changes": changes_of(source),
        "worlds": worlds_of(source),
        "viewer": viewer_of(source),
    }
