"""Trinity against GEPA on public tasks. The same command again goes on after a stop, and pays for nothing twice.

run OUT --data FOLDER        train and test the arms; authors answer in OUT/mailbox/TASK/ARM
again OUT --data FOLDER      run only Trinity's arm again, as a repeated look, where OUT has the other arms' results
warm OUT --data FOLDER       pay ahead for the bare actor on the first cases of Trinity's search; needs no author
transfer OUT --data FOLDER   test Trinity's Banking77 export with a strong actor, through two more mailboxes
speed OUT --data FOLDER      time the bare actor on training cases
report OUT                   print the results so far
"""

import argparse
import asyncio
import contextlib
import sys
from pathlib import Path

from benchmarks.public.agent_code import SANDBOX_SECONDS
from benchmarks.public.arms import run_again, run_arms, run_transfer
from benchmarks.public.bench import Bench, OneAtATime, side_by_side
from benchmarks.public.models import embedded_actor, token_counter
from benchmarks.public.plan import ARMS, PLAN, Plan
from benchmarks.public.report import report
from benchmarks.public.speed import measure
from benchmarks.public.tasks import SOURCES, load_task
from benchmarks.public.trinity_arm import warm
from trinity.core.errors import BadInput, TrinityError
from trinity.core.files import write_atomically
from trinity.core.model import ProviderError
from trinity.ledger.run import locked
from trinity.sandbox.cells import LocalSandbox

_TIMED_CASES = 20


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.public", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["run", "again", "warm", "transfer", "speed", "report"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, help="the folder that holds banking77/ and gsm8k/")
    parser.add_argument("--tasks", nargs="+", choices=SOURCES, help="only these; by default all of the plan")
    parser.add_argument("--arms", nargs="+", choices=ARMS, help="only these; by default all of the plan")
    parser.add_argument("--cases", type=int, default=30, help="for warm: the practice cases of each task")
    parser.add_argument("--plan", type=Path, default=PLAN)
    options = parser.parse_args(arguments)
    if options.step == "report":
        if options.tasks or options.arms:
            parser.error("report covers all tasks and arms, so it takes neither --tasks nor --arms")
    elif options.data is None:
        parser.error(f"{options.step} needs --data")
    elif not options.data.is_dir():
        parser.error(f"there is no folder {options.data}")
    return options


async def play(options, plan, actor, count) -> None:
    names = ["banking77"] if options.step == "transfer" else [*dict.fromkeys(options.tasks or plan.tasks)]
    if unplanned := [name for name in names if name not in plan.tasks]:
        raise BadInput(f"{options.plan} has no task {unplanned[0]}.")
    tasks, out = [load_task(name, plan, options.data) for name in names], options.out.resolve()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback((workers := LocalSandbox(SANDBOX_SECONDS)).close)
        stack.push_async_callback(actor.close)
        async with (sandbox := OneAtATime(workers)).cell():  # Without a sandbox, stop before anything is paid.
            pass
        for name in names:
            # The transfer writes only files of its own, so it may run while other arms still do.
            stack.enter_context(locked(out / name / "transfer" if options.step == "transfer" else out / name))
        benches = [Bench(plan, task, out, actor, count, sandbox) for task in tasks]
        if options.step == "speed":
            for bench in benches:
                print(await measure(bench, actor, _TIMED_CASES), flush=True)
        elif options.step == "warm":
            await side_by_side(warm(bench, options.cases) for bench in benches)
        elif options.step == "again":
            await side_by_side(map(run_again, benches))
        elif options.step == "transfer":
            await run_transfer(*benches)
        else:
            await side_by_side(run_arms(bench, options.arms or plan.arms) for bench in benches)


def main(options) -> None:
    plan = Plan.read(options.plan)
    if options.step != "report":
        asyncio.run(play(options, plan, embedded_actor(plan.actor), token_counter(plan.actor)))
    elif not any(options.out.glob("*/points*")):
        raise BadInput(f"There are no results in {options.out}. Name the folder that was OUT for run.")
    if options.step not in ("speed", "warm"):
        write_atomically(options.out / "report.md", (text := report(plan, options.out)).encode())
        print(text)


if __name__ == "__main__":
    try:
        main(parse())
    except (TrinityError, ProviderError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit("Stopped. The same command goes on.")
