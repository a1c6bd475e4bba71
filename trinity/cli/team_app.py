"""`trinity coordinator` and `trinity conductor`, which have the same commands."""

from pathlib import Path
from typing import Annotated

import typer

from trinity.cli.arguments import FromOption, OutOption, ProjectPath


def team_app(kind: str, about: str) -> typer.Typer:
    app = typer.Typer(help=about, no_args_is_help=True, rich_markup_mode=None)

    @app.command()
    def profile(project: ProjectPath, out: OutOption) -> None:
        """Measure each member alone, and what a choice among them could gain. `train` reuses it."""
        from trinity.cli.launch import run_launch
        from trinity.flows.launch import Launch

        run_launch(Launch.of(project, "profile", out))

    @app.command()
    def train(project: ProjectPath, out: OutOption, source: FromOption = None) -> None:
        """Profile the members, train the leader, and take the sealed test."""
        from trinity.cli.launch import run_launch
        from trinity.flows.launch import Launch

        run_launch(Launch.of(project, kind, out, [source]))

    @app.command()
    def ask(
        team: Annotated[Path, typer.Argument(metavar="TEAM", help="A team's folder, or the run that trained it.")],
        question: Annotated[str, typer.Argument(metavar="QUESTION", help="Or - to read standard input.")],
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

    return app
