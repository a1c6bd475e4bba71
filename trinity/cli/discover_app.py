"""`trinity discover`, and its controls."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from trinity.cli.arguments import FromOption, OutOption, ProjectPath, RunPath


class _SearchByDefault(TyperGroup):
    """`discover PROJECT` is `discover search PROJECT`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        return super().parse_args(ctx, args if not args or args[0] in [*self.commands, "--help"] else ["search", *args])


discover_app = typer.Typer(
    cls=_SearchByDefault,
    help="Find tasks for a topic, check them, and split their instances into pools.\n\n"
    "`trinity discover PROJECT --out RUN` is short for `trinity discover search PROJECT --out RUN`.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

# Commands that take RUN also accept `PROJECT --out RUN`, as every stage does.
HiddenOut = Annotated[Path | None, typer.Option("--out", metavar="RUN", hidden=True)]
Total = Annotated[int | None, typer.Option(metavar="N", min=0, max=1_000_000, help="The new total.")]


@discover_app.command()
def search(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    new: Annotated[bool, typer.Option("--new", help="Set the run's stages aside, and start anew.")] = False,
) -> None:
    """Search for the project's topic, or go on searching. Without a topic, take the listed tasks."""
    from trinity.cli.discovery import search_for_tasks

    search_for_tasks(project, out, source, new=new)


@discover_app.command()
def connect_test(project: ProjectPath, out: HiddenOut = None) -> None:
    """Make one real request to the author, the reviewer and the search, and fetch what it finds."""
    from trinity.cli.discovery import try_connection

    try_connection(project)


@discover_app.command()
def status(
    run: RunPath,
    out: HiddenOut = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show the budget, the tasks, the gaps and the skipped sources, of a live run too."""
    from trinity.cli.library import print_status

    print_status(out or run, as_json=as_json)


@discover_app.command()
def budget(
    run: RunPath, out: HiddenOut = None, turns: Total = None, searches: Total = None, rounds: Total = None
) -> None:
    """Show the search's budget, or raise it."""
    from trinity.cli.discovery import change_budget

    given = {"turns": turns, "searches": searches, "rounds": rounds}
    change_budget(out or run, {name: total for name, total in given.items() if total is not None})


@discover_app.command()
def split(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    unseen_fraction: Annotated[float | None, typer.Option(metavar="F", help="Between 0 and 1.")] = None,
    accept_gaps: Annotated[bool, typer.Option("--accept-gaps", help="Seal it even with too few unseen tasks.")] = False,
) -> None:
    """Match the tasks found so far to drivers, and split them again. Searches no further."""
    from trinity.cli.discovery import split_again

    split_again(project, out, source, unseen_fraction, accept_gaps=accept_gaps)


@discover_app.command()
def export(
    run: RunPath,
    out: HiddenOut = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Default: RUN/library.")] = None,
) -> None:
    """Write the task tree, a dated handoff, and the runnable tasks as TOML."""
    from trinity.cli.library import export_library

    export_library(out or run, to)


@discover_app.command()
def scaffold(
    run: RunPath,
    task: Annotated[str, typer.Argument(metavar="TASK", help="Its id, as `status` shows it.")],
    to: Annotated[Path | None, typer.Option(metavar="FILE", help="A new file. Default: TASK.py.")] = None,
) -> None:
    """Write the beginning of a driver for a task that has none."""
    from trinity.cli.library import write_scaffold

    write_scaffold(run, task, to)
