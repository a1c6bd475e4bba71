"""Three ways to call the `trinity` command. Take the first that will do, since each costs more than the one before.

`trinity` calls it in this process. `command` gives the arguments for a process that a test can signal or kill. Both run
the stages without Prefect, whose import and server take far longer than a small run. `real_command` leaves nothing out.
"""

import asyncio
import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

from trinity.cli.app import main
from trinity.flows.launch import Launch, Stopper, run_here_or_on_dask


def _run_without_prefect(launch, progress):
    async def run():
        async with launch.opened(progress, Stopper()) as (host, pending):
            await run_here_or_on_dask(host, pending)

    asyncio.run(run())


def main_without_prefect(arguments):
    with mock.patch.object(Launch, "run_as_flow", _run_without_prefect):
        main(arguments)


def trinity(*arguments, cwd=".", env=None, stdin=""):
    """Returns what `subprocess.run` would. `env` adds variables. An error that would print a traceback is raised."""
    arguments, status = [*map(str, arguments)], 0
    given, out, err = (io.TextIOWrapper(io.BytesIO(text.encode()), write_through=True) for text in (stdin, "", ""))
    with (
        mock.patch.multiple(sys, stdin=given, stdout=out, stderr=err),
        mock.patch.dict(os.environ, env or {}),
        contextlib.chdir(cwd),
    ):
        try:
            main_without_prefect(arguments)
        except SystemExit as ended:
            status = ended.code or 0
    return subprocess.CompletedProcess(arguments, status, *(each.buffer.getvalue().decode() for each in (out, err)))


def command(*arguments):
    return [sys.executable, "-P", __file__, *map(str, arguments)]


def real_command(*arguments):
    return [sys.executable, "-m", "trinity", *map(str, arguments)]


if __name__ == "__main__":
    main_without_prefect(sys.argv[1:])
