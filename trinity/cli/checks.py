"""`trinity check`."""

import asyncio
import sys
from collections.abc import Sequence
from pathlib import Path

from trinity.config.loading import load_project
from trinity.core.errors import TrinityError
from trinity.core.text import printable
from trinity.stages.pipeline.check import Report, examine


def check_drivers(path: Path) -> None:
    reports = asyncio.run(examine(*load_project(path, trains=False), say_aside))
    if not reports:
        print("The project lists no task. `trinity discover` checks each one that it finds.")
    if failed := print_reports(reports):
        raise TrinityError(f"{failed} of {len(reports)} tasks fail the check.")


def say_aside(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def print_reports(reports: Sequence[Report]) -> int:
    """Print the reports, and return how many failed."""
    for report in reports:
        print(*map(printable, report.lines()), sep="\n")
    return sum(report.problem is not None for report in reports)
