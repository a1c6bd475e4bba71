"""The arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

ProjectPath = Annotated[Path, typer.Argument(metavar="PROJECT", help="A trinity.toml, or its folder.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]
OutOption = Annotated[
    Path, typer.Option("--out", metavar="RUN", help="The run's folder. The same command again resumes.")
]
FromOption = Annotated[
    Path | None, typer.Option("--from", metavar="RUN", help="Take the earlier stages from this run. Default: --out.")
]
