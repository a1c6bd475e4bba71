"""The `trinity` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from trinity import __version__
from trinity.cli.arguments import FromOption, OutOption, ProjectPath, RunPath
from trinity.cli.discover_app import discover_app
from trinity.cli.team_app import team_app
from trinity.core.errors import BadInput, TrinityError

app = typer.Typer(
    help="Make a frozen model better at your tasks, and prove by how much.",
    epilog="Exit status: 0 complete, 1 failed, 2 bad input, 3 stopped and resumable.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

app.add_typer(discover_app, name="discover")
app.add_typer(team_app("coordinator", "A team led by an evolved head, which chooses each turn."), name="coordinator")
app.add_typer(team_app("conductor", "A team led by a model, which writes a whole workflow."), name="conductor")

TrainingRun = Annotated[Path | None, typer.Option(metavar="RUN", help="The run that holds the sealed training.")]


class CohortOption(StrEnum):
    train = "train"
    unseen = "unseen"


class Grouping(StrEnum):
    stage = "stage"
    role = "role"
    model = "model"
    node = "node"
    task = "task"


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"trinity {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    pass


@app.command()
def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    template: Annotated[
        str, typer.Option(metavar="NAME", help="quickstart, agent, driver, gymnasium, dataset or discover.")
    ] = "quickstart",
) -> None:
    """Make a project that runs as it is."""
    from trinity.cli.init import make_project

    make_project(folder, template)


@app.command()
def doctor(
    project: Annotated[Path | None, typer.Argument(metavar="[PROJECT]")] = None,
    gain: Annotated[float | None, typer.Option(help="Say how many test cases this gain, in points, needs.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Try the models for real, and estimate from that.")] = False,
) -> None:
    """Check the sandbox, models, keys and drivers, and estimate the cost. Spends nothing without --live."""
    from trinity.cli.doctor import diagnose

    diagnose(project, gain, live=live)


@app.command()
def check(project: ProjectPath) -> None:
    """Check every task's driver against the contract. Calls no model."""
    from trinity.cli.checks import check_drivers

    check_drivers(project)


@app.command()
def run(
    project: ProjectPath,
    out: OutOption,
    finish: Annotated[bool, typer.Option("--finish", help="Stop training, and test what was kept so far.")] = False,
) -> None:
    """Run all stages, and print what was learnt and gained."""
    from trinity.cli.launch import run_launch
    from trinity.flows.launch import Launch

    run_launch(Launch.of(project, "run", out, finish=finish))


@app.command()
def explore(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    handoff: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A run's discover/handoff.json, or a dated one.")
    ] = None,
    cohort: Annotated[CohortOption, typer.Option(help="Unseen tasks need a sealed training run.")] = CohortOption.train,
    training_run: TrainingRun = None,
) -> None:
    """Watch the bare agent on practice instances."""
    from trinity.cli.launch import run_launch, run_of
    from trinity.flows.launch import Launch

    stage = "explore" if cohort is CohortOption.train else "explore-unseen"
    run_launch(Launch.of(project, stage, out, [training_run, source, run_of(handoff, "discover/handoff.json")]))


@app.command()
def analyse(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    runs: Annotated[Path | None, typer.Option(metavar="FILE", help="A run's explore/runs.json.")] = None,
) -> None:
    """Name the capabilities behind the failures, and build their tree."""
    from trinity.cli.launch import run_launch, run_of
    from trinity.flows.launch import Launch

    run_launch(Launch.of(project, "analyse", out, [source, run_of(runs, "explore/runs.json")]))


@app.command()
def prepare(
    project: ProjectPath,
    source: Annotated[Path, typer.Option("--from", metavar="RUN", help="A run with a sealed analysis.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")],
) -> None:
    """Write the validated training configuration."""
    from trinity.cli.launch import write_configuration

    write_configuration(project, source, out)


@app.command()
def train(project: ProjectPath, out: OutOption, source: FromOption = None) -> None:
    """Try changes to the harness, and keep those that help."""
    from trinity.cli.launch import run_launch
    from trinity.flows.launch import Launch

    run_launch(Launch.of(project, "train", out, [source]))


@app.command()
def route(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="A routing plan. Default: generated.")] = None,
    training_run: TrainingRun = None,
) -> None:
    """Choose a harness for each task, and take the sealed test."""
    from trinity.cli.launch import run_launch
    from trinity.flows.launch import Launch

    run_launch(Launch.of(project, "route", out, [training_run, source], plan=plan))


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    force: Annotated[bool, typer.Option("--force", help="Also if it tested worse, or holds private cases.")] = False,
) -> None:
    """Write a run's trained harnesses, for use without the pipeline."""
    from trinity.cli.ledgers import export_run

    export_run(run, out, force=force)


@app.command()
def evaluate(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="An export's folder, or a trained run's.")],
    project: ProjectPath,
    out: OutOption,
    finish: Annotated[bool, typer.Option("--finish", help="Seal the test although a task dropped out of it.")] = False,
) -> None:
    """Test an export on a project's tasks and actor, with no training."""
    from trinity.cli.launch import run_launch
    from trinity.flows.launch import Launch

    run_launch(Launch.of(project, "evaluate", out, export=export, finish=finish))


@app.command()
def proxy(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="An export's folder.")],
    project: Annotated[
        Path | None, typer.Option("--project", metavar="PROJECT", help="Use this project's actor.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="As for TRINITY_MODEL.")] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="Needed if the export has several.")] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Beyond loopback, set TRINITY_PROXY_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="0 is any free one.")] = 4300,
    force: Annotated[bool, typer.Option("--force", help="Also if it tested worse, or with another model.")] = False,
) -> None:
    """Serve an export between your own agent and its model."""
    from trinity.cli.proxy import serve_export

    serve_export(export, task, model, project, host, port, force=force)


@app.command()
def serve(
    project: Annotated[Path | None, typer.Argument(metavar="[PROJECT]", help="Fills in the forms.")] = None,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1. Beyond loopback, set TRINITY_PASSWORD.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", min=0, max=65_535, help="Default: 4200.")] = None,
) -> None:
    """Start the Prefect server and UI, with a form for each stage."""
    from trinity.cli.serve import serve

    serve(project, host, port)


@app.command()
def metrics(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one page.")] = None,
    by: Annotated[Grouping, typer.Option(help="The rows of the table of spend.")] = Grouping.stage,
) -> None:
    """Report spend, modules and scores, of live runs too."""
    from trinity.cli import report

    if as_json + as_csv + (html is not None) > 1:
        raise BadInput("Choose one of --json, --csv and --html.")
    if html is not None:
        report.write_page(runs, html)
    elif as_json or as_csv:
        (report.print_json if as_json else report.print_csv)(runs)
    else:
        report.print_metrics(runs, by)


@app.command()
def verify(
    run: RunPath,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also run it again from recorded replies. This runs its drivers' code.")
    ] = False,
    by_address: Annotated[
        bool, typer.Option("--by-address", help="In the replay, let a reply serve its address even if reworded.")
    ] = False,
) -> None:
    """Check every hash of a run."""
    from trinity.cli.ledgers import verify_run

    verify_run(run, replay=replay, by_address=by_address)


@app.command()
def sql(
    run: RunPath,
    query: Annotated[str, typer.Argument(metavar="QUERY")],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list of rows.")] = False,
) -> None:
    """Query a run: events, calls, prompts, episodes, worlds, candidates, proposals, gates, choices, teamwork."""
    from trinity.cli.ledgers import print_query

    print_query(run, query, as_json=as_json)


def main(arguments: list[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A task's name may not fit the terminal's encoding.
    try:
        app(arguments, prog_name="trinity")
    except (TrinityError, OSError) as error:
        from trinity.core.text import printable

        print(printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, TrinityError) else 1)
