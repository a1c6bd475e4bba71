"""`trinity check` for your own pytest suite."""

import asyncio
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from trinity.config.loading import load_project
from trinity.config.project import Project
from trinity.stages.pipeline.preflight import examine

__all__ = ["check_driver", "check_project"]


def check_driver(driver: str | os.PathLike[str], *, strict: bool = False, **task: Any) -> None:
    """Fail the test unless the driver keeps the contract. `task` holds settings as under [[tasks]], such as `options`.

    Paths start from the working directory. Advice becomes warnings, or with `strict` fails the test too.
    """
    __tracebackhide__ = True
    unused = {"unused": {"provider": "local", "model": "unused"}}
    tasks = [{"id": "driver", "driver": os.fspath(driver)} | task]
    _check(Project.model_validate({"models": unused, "tasks": tasks}), Path.cwd(), strict)


def check_project(path: str | os.PathLike[str], *, strict: bool = False) -> None:
    """The same for every task of a project file."""
    __tracebackhide__ = True
    _check(*load_project(Path(path), trains=False), strict)


def _check(project: Project, folder: Path, strict: bool) -> None:
    __tracebackhide__ = True
    with ThreadPoolExecutor(1) as thread:  # The test may itself be running in an event loop.
        reports = thread.submit(asyncio.run, examine(project, folder)).result()
    if failed := [report for report in reports if report.problem or (strict and report.warnings)]:
        pytest.fail("\n".join(line for report in failed for line in report.lines()), pytrace=False)
    for report in reports:
        for text in report.warnings:
            warnings.warn(f"{report.task}: {text}", stacklevel=3)
