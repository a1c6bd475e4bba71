"""Every command, argument and flag of `trinity`. A command imports its code when it runs, so that `--help` is quick."""

import atexit
import gc
import io
import sys
from collections.abc import Coroutine
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer.core import TyperGroup

from trinity import __version__
from trinity.core.errors import TrinityError

ProjectPath = Annotated[Path, typer.Argument(metavar="PROJECT", help="A trinity.toml, or its folder.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
OutOption = Annotated[
    Path, typer.Option("--out", metavar="RUN", help="The run's folder. The same command again resumes.")
]
FromOption = Annotated[
    Path | None, typer.Option("--from", metavar="RUN", help="Take the earlier stages from this run. Default: --out.")
]

TrainingRun = Annotated[Path | None, typer.Option(metavar="RUN", help="The run that holds the sealed training.")]
GoalOption = Annotated[Literal["score", "cost"] | None, typer.Option(help="Overrides training.goal.")]
MarginOption = Annotated[
    float | None, typer.Option(metavar="SHARE", help="The loss of score that a saving may cost. Default: 0.02.")
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]
# The controls of `discover` that take RUN also accept `PROJECT --out RUN`, as every stage does.
HiddenOut = Annotated[Path | None, typer.Option("--out", metavar="RUN", hidden=True)]
NewTotal = Annotated[int | None, typer.Option(metavar="N", min=0, max=1_000_000, help="The new total.")]

app = typer.Typer(
    help="Make a frozen model better at your tasks, and prove by how much.",
    epilog="Exit status: 0 complete, 1 failed, 2 bad input, 3 stopped and resumable, 4 a version is worse, "
    "130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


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
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Where to make it. Nothing is overwritten.")],
    template: Annotated[
        str, typer.Option(metavar="NAME", help="quickstart, agent, driver, gymnasium, dataset or discover.")
    ] = "quickstart",
) -> None:
    """Make a project that runs as it is."""
    from trinity.cli.init import make_project

    make_project(folder, template)


@app.command()
def doctor(
    project: Annotated[Path | None, typer.Argument(metavar="[PROJECT]", help="A trinity.toml, or its folder.")] = None,
    gain: Annotated[float | None, typer.Option(help="Say how many test cases this gain, in points, needs.")] = None,
    live: Annotated[bool, typer.Option("--live", help="Try the models for real, and estimate from that.")] = False,
    goal: GoalOption = None,
    margin: MarginOption = None,
) -> None:
    """Check the sandbox, models, keys and drivers, and estimate the cost. Spends nothing without --live."""
    from trinity.cli.doctor import run_doctor

    run_doctor(project, gain, live=live, goal=goal, margin=margin)


@app.command()
def check(project: ProjectPath) -> None:
    """Check every task's driver against the contract. Calls no model."""
    from trinity.cli.doctor import check_drivers

    check_drivers(project)


@app.command()
def run(
    project: ProjectPath,
    out: OutOption,
    finish: Annotated[bool, typer.Option("--finish", help="Stop training, and test what was kept so far.")] = False,
    goal: GoalOption = None,
    margin: MarginOption = None,
) -> None:
    """Run all stages, and print what was learnt and gained."""
    _launch(project, "run", out, finish=finish, goal=goal, margin=margin)


@app.command()
def explore(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    handoff: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A run's discover/handoff.json, or a dated one.")
    ] = None,
    cohort: Annotated[Literal["train", "unseen"], typer.Option(help="Unseen tasks need a sealed training.")] = "train",
    training_run: TrainingRun = None,
) -> None:
    """Watch the bare agent on practice cases."""
    from trinity.cli.stages import run_of

    stage = "explore" if cohort == "train" else "explore-unseen"
    _launch(project, stage, out, training_run, source, run_of(handoff, "discover/handoff.json"))


@app.command()
def analyse(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    runs: Annotated[Path | None, typer.Option(metavar="FILE", help="A run's explore/runs.json.")] = None,
) -> None:
    """Name the capabilities behind the failures, and build their tree."""
    from trinity.cli.stages import run_of

    _launch(project, "analyse", out, source, run_of(runs, "explore/runs.json"))


@app.command()
def prepare(
    project: ProjectPath,
    source: Annotated[Path, typer.Option("--from", metavar="RUN", help="A run with a sealed analysis.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="A new file.")],
) -> None:
    """Write the validated training configuration."""
    from trinity.cli.stages import write_configuration

    _run(write_configuration(project, source, out))


@app.command()
def train(project: ProjectPath, out: OutOption, source: FromOption = None) -> None:
    """Try changes to the harness, and keep those that help."""
    _launch(project, "train", out, source)


@app.command()
def route(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    plan: Annotated[Path | None, typer.Option(metavar="FILE", help="A routing plan. Default: generated.")] = None,
    training_run: TrainingRun = None,
) -> None:
    """Choose a harness for each task, and take the sealed test."""
    _launch(project, "route", out, training_run, source, plan=plan)


@app.command()
def export(
    run: RunPath,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")],
    force: Annotated[
        bool, typer.Option("--force", help="Export even if it tested worse, or holds private cases.")
    ] = False,
) -> None:
    """Write a run's trained harnesses, for use without the pipeline."""
    from trinity.cli.report import export_run

    export_run(run, out, force=force)


@app.command()
def evaluate(
    export: Annotated[Path, typer.Argument(metavar="EXPORT", help="An export's folder, or a trained run's.")],
    project: ProjectPath,
    out: OutOption,
    finish: Annotated[bool, typer.Option("--finish", help="Seal the test although a task dropped out of it.")] = False,
    fail_if_worse: Annotated[bool, typer.Option("--fail-if-worse", help="Exit with status 4 if it is worse.")] = False,
) -> None:
    """Test an export on a project's tasks and actor, with no training."""
    _launch(project, "evaluate", out, export=export, finish=finish, is_gate=fail_if_worse)


@app.command()
def compare(
    versions: Annotated[list[str], typer.Argument(metavar="VERSION...", help="Each is [NAME=]PART[,PART...].")],
    out: OutOption = Path("compare"),
    margin: Annotated[
        float | None, typer.Option(help="A version is cheaper if it saves money, and a larger loss is ruled out.")
    ] = None,
) -> None:
    """Test versions against the first, on all its cases. Exits with status 4 if one is worse.

    A part is a project, an export, or a model: provider:name, or the name of a table under [models]. A version that
    names no project has the first one's. For example: trinity compare today=../main edit=. small=.,openai:gpt-5-mini
    """
    from trinity.cli.stages import run_launch
    from trinity.flows.launch import Launch

    run_launch(Launch.comparing(versions, out, margin))


@app.command()
def proxy(
    export: Annotated[
        Path | None, typer.Argument(metavar="[EXPORT]", help="An export. Without one, calls pass unchanged.")
    ] = None,
    project: Annotated[
        Path | None, typer.Option("--project", metavar="PROJECT", help="Use this project's actor.")
    ] = None,
    model: Annotated[str | None, typer.Option(metavar="NAME", help="The agent's model, as provider:name.")] = None,
    models: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A further model that the harness calls. Repeat it for each."),
    ] = None,
    task: Annotated[str | None, typer.Option(metavar="ID", help="The task, if the export has several.")] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Beyond loopback, set TRINITY_PROXY_KEY.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(metavar="N", min=0, max=65_535, help="The port. 0 is any free one.")] = 4300,
    force: Annotated[
        bool, typer.Option("--force", help="Serve even if it tested worse, or with another model.")
    ] = False,
    record: Annotated[Path | None, typer.Option(metavar="DIR", help="Write calls and feedback here.")] = None,
    record_mb: Annotated[
        float, typer.Option(metavar="N", help="Beyond this size, the oldest calls are deleted.")
    ] = 1024,
    trial: Annotated[Path | None, typer.Option(metavar="EXPORT", help="Try this export live. Needs --record.")] = None,
    share: Annotated[float, typer.Option(metavar="X", help="The share of conversations that the trial gets.")] = 0.1,
) -> None:
    """Serve an export between your own agent and its model. SIGHUP reads the exports again."""
    from trinity.cli.servers import serve_export

    serve_export(export, task, model, project, host, port, force, models or (), record, record_mb, trial, share)


@app.command()
def trial(
    recording: Annotated[Path, typer.Argument(metavar="DIR", help="The folder that the proxies record in.")],
    action: Annotated[
        Literal["promote", "withdraw"], typer.Argument(metavar="promote|withdraw", help="Your decision.")
    ],
) -> None:
    """End the latest live trial on every replica: its export gets all traffic, or none."""
    from trinity.cli.report import end_trial

    end_trial(recording, "promoted" if action == "promote" else "withdrawn")


@app.command()
def serve(
    project: Annotated[Path | None, typer.Argument(metavar="[PROJECT]", help="A project to fill in the forms.")] = None,
    host: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Default: 127.0.0.1. Beyond loopback, set TRINITY_PASSWORD.")
    ] = None,
    port: Annotated[int | None, typer.Option(metavar="N", min=0, max=65_535, help="The port. Default: 4200.")] = None,
) -> None:
    """Start the Prefect server and UI, with a form for each stage."""
    from trinity.cli.servers import serve

    serve(project, host, port)


@app.command()
def metrics(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Runs, or one recording.")],
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report as one page.")] = None,
    by: Annotated[Literal["stage", "role", "model", "node", "task"], typer.Option(help="Group the spend.")] = "stage",
) -> None:
    """Report spend, modules and scores, of live runs too. For a recording, report its traffic and trials."""
    from trinity.cli.report import report_on

    report_on(runs, by, as_json=as_json, csv=as_csv, html=html)


@app.command()
def verify(
    run: RunPath,
    replay: Annotated[
        bool, typer.Option("--replay", help="Also run it again from recorded replies. This runs its drivers' code.")
    ] = False,
    by_address: Annotated[
        bool, typer.Option("--by-address", help="In the replay, reuse replies even if prompts were reworded.")
    ] = False,
) -> None:
    """Check every hash of a run."""
    from trinity.cli.report import verify_run

    verify_run(run, replay=replay, by_address=by_address)


@app.command()
def sql(
    run: RunPath,
    query: Annotated[str, typer.Argument(metavar="QUERY", help="One SQL statement that only reads.")],
    as_json: JsonFlag = False,
) -> None:
    """Query a run: events, calls, prompts, episodes, worlds, candidates, proposals, gates, choices, teamwork."""
    from trinity.cli.report import print_query

    print_query(run, query, as_json=as_json)


class _SearchByDefault(TyperGroup):
    """`discover PROJECT` is `discover search PROJECT`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        first = args[0] if args else "--help"
        is_mistyped = get_close_matches(first, self.commands, cutoff=0.75) and not Path(first).exists()
        is_command = first in [*self.commands, "--help"] or is_mistyped
        return super().parse_args(ctx, args if is_command else ["search", *args])


discover_app = typer.Typer(
    cls=_SearchByDefault,
    help="Find tasks for a topic, check them, and split their cases into pools.\n\n"
    "`trinity discover PROJECT --out RUN` is short for `trinity discover search PROJECT --out RUN`.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@discover_app.command()
def search(
    project: ProjectPath,
    out: OutOption,
    source: FromOption = None,
    new: Annotated[bool, typer.Option("--new", help="Set the run's stages aside, and start anew.")] = False,
) -> None:
    """Search for the project's topic, or go on searching. Without a topic, take the listed tasks."""
    if new:
        from trinity.cli.discovery import set_search_aside

        set_search_aside(project, out)
    _launch(project, "discover", out, source)


@discover_app.command()
def connect_test(project: ProjectPath, out: HiddenOut = None) -> None:
    """Make one real request to the author, the reviewer and the search, and fetch what it finds."""
    from trinity.cli.discovery import try_connection

    _run(try_connection(project))


@discover_app.command()
def status(run: RunPath, out: HiddenOut = None, as_json: JsonFlag = False) -> None:
    """Show the budget, the tasks, the gaps and the skipped sources, of a live run too."""
    from trinity.cli.discovery import print_status

    print_status(out or run, as_json=as_json)


@discover_app.command()
def budget(
    run: RunPath, out: HiddenOut = None, turns: NewTotal = None, searches: NewTotal = None, rounds: NewTotal = None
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
    unseen_fraction: Annotated[
        float | None, typer.Option(metavar="F", help="The share of tasks to keep out of training.")
    ] = None,
    accept_gaps: Annotated[bool, typer.Option("--accept-gaps", help="Seal it even with too few unseen tasks.")] = False,
) -> None:
    """Match the tasks found so far to drivers, and split them again. Searches no further."""
    from trinity.cli.discovery import record_new_split

    _run(record_new_split(project, out, source, unseen_fraction, accept_gaps=accept_gaps))
    _launch(project, "discover", out, finish=True)


@discover_app.command("export")
def export_tasks(
    run: RunPath,
    out: HiddenOut = None,
    to: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write. Default: RUN/library.")] = None,
) -> None:
    """Write the task tree, a dated handoff, and the runnable tasks as TOML."""
    from trinity.cli.discovery import export_library

    export_library(out or run, to)


def _team_commands(kind: str, about: str) -> typer.Typer:
    """`trinity coordinator` and `trinity conductor` have the same commands."""
    group = typer.Typer(help=about, no_args_is_help=True, rich_markup_mode=None)

    @group.command()
    def profile(project: ProjectPath, out: OutOption) -> None:
        """Measure each member alone, and what a choice among them could gain. `train` reuses it."""
        _launch(project, "profile", out)

    @group.command()
    def train(project: ProjectPath, out: OutOption, source: FromOption = None) -> None:
        """Profile the members, train the leader, and take the sealed test."""
        _launch(project, kind, out, source)

    @group.command()
    def ask(
        team: Annotated[Path, typer.Argument(metavar="TEAM", help="A team's folder, or the run that trained it.")],
        question: Annotated[str, typer.Argument(metavar="QUESTION", help="The text, or - to read standard input.")],
        schema: Annotated[str, typer.Option(metavar="JSON", help="The answer's JSON Schema.")] = '{"type":"string"}',
        project: Annotated[
            Path | None,
            typer.Option("--project", metavar="PROJECT", help="Its [models] replace the saved ones of the same name."),
        ] = None,
        as_json: Annotated[bool, typer.Option("--json", help="Print JSON, with who did what.")] = False,
    ) -> None:
        """Put one question to a trained team. It belongs to no run, so no cap holds it."""
        from trinity.cli.ask import ask_team

        ask_team(kind, team, question, schema, project, as_json=as_json)

    return group


app.add_typer(discover_app, name="discover")
app.add_typer(
    _team_commands("coordinator", "A team led by an evolved head, which chooses each turn."), name="coordinator"
)
app.add_typer(_team_commands("conductor", "A team led by a model, which writes a whole workflow."), name="conductor")


def _launch(project: Path, command: str, out: Path, *sources: Path | None, **options: Any) -> None:
    from trinity.cli.stages import run_launch
    from trinity.flows.launch import Launch

    run_launch(Launch.of(project, command, out, *sources, **options))


def _run(work: Coroutine[Any, Any, None]) -> None:
    import asyncio

    asyncio.run(work)


def main(arguments: list[str] | None = None) -> None:
    # Imports make many objects and little garbage. Searching them for cycles, also at exit, is a fifth of a start.
    gc.set_threshold(20_000)
    # Triton, which PyTorch imports, prints a page about leaks if its objects are not collected.
    atexit.register(lambda: gc.unfreeze() if "triton" in sys.modules else gc.freeze())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A task's name may not fit the terminal's encoding.
    try:
        app(arguments, prog_name="trinity")
    except (TrinityError, OSError) as error:
        from trinity.core.text import printable

        print(printable(str(error)), file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, TrinityError) else 1)
