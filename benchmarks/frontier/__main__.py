"""Trinity against a harness written in one shot, with a frontier model as the actor and as the author.

run OUT --data FOLDER   train and test both arms; the same command goes on after a stop, and asks nothing twice
batches OUT             while that runs: list the batches for actors, and the requests for authors
report OUT              print the results so far
"""

import argparse
import contextlib
import os
import sys
import threading
import time
import traceback
from pathlib import Path

from benchmarks.frontier.arms import ONE_SHOT, TRINITY, one_shot_arm, trinity_arm
from benchmarks.frontier.batches import distribute, gather
from benchmarks.frontier.report import file_of, report
from benchmarks.frontier.tasks import PLAN, SCORERS, Plan, load_task
from trinity.core.data import compact, digest, readable
from trinity.core.errors import BadInput, TrinityError
from trinity.core.files import write_atomically
from trinity.ledger.run import locked

_POLL_SECONDS = 0.5


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        "python -m benchmarks.frontier", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("step", choices=["run", "batches", "report"])
    parser.add_argument("out", type=Path)
    parser.add_argument("--data", type=Path, help="the folder that holds formula/, finer/ and facility/")
    parser.add_argument("--tasks", nargs="+", choices=SCORERS, help="only these; by default all of the plan")
    parser.add_argument("--plan", type=Path, default=PLAN)
    parser.add_argument("--quiet", type=float, default=15, help="for batches: the seconds with no new request to await")
    options = parser.parse_args(arguments)
    if options.step == "run" and options.data is None:
        parser.error("run needs --data")
    if options.step != "run" and not options.out.is_dir():
        parser.error(f"there is no folder {options.out}")
    return options


def run(plan: Plan, names: list[str], data: Path, out: Path) -> None:
    """All arms run side by side, so that one round of batches serves them all."""
    if unplanned := [name for name in names if name not in plan.tasks]:
        raise BadInput(f"The plan has no task {unplanned[0]}.")
    tasks, failed = [load_task(name, plan, data) for name in dict.fromkeys(names)], []
    for task in tasks:
        fixed = compact({"plan": plan.as_json(), "cases": digest([task.system, task.training, task.sealed])}).encode()
        if (file := out / task.name / "plan.json").exists() and file.read_bytes() != fixed:
            raise BadInput(f"{file.parent} was begun with another plan or other data. Use a new folder.")
        write_atomically(file, fixed)

    def finish(task, arm, work):
        try:
            write_atomically(file_of(out, task.name, arm), readable(work(plan, task)))
            print(f"{task.name}, {arm}: done", flush=True)
        except Exception:
            failed.append(f"{task.name}, {arm}")
            traceback.print_exc()

    arms = [(task, *arm) for task in tasks for arm in ((TRINITY, trinity_arm), (ONE_SHOT, one_shot_arm))]
    left = [each for each in arms if not file_of(out, each[0].name, each[1]).exists()]
    threads = [threading.Thread(target=finish, args=each, daemon=True) for each in left]
    with locked(out), contextlib.chdir(out):
        (out / "DONE").unlink(missing_ok=True)
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            distribute(out)
            time.sleep(_POLL_SECONDS)
    if failed:
        raise TrinityError(f"These arms failed: {'; '.join(failed)}. The same command goes on.")
    (out / "DONE").touch()


def main(options) -> None:
    plan, out = Plan.read(options.plan), options.out.resolve()
    if options.step == "batches":
        print(*gather(out, options.quiet), sep="\n")
        return
    if options.step == "run":
        run(plan, options.tasks or [*plan.tasks], options.data, out)
    write_atomically(out / "report.md", (text := report(plan, out)).encode())
    print(text)


if __name__ == "__main__":
    try:
        main(parse())
    except TrinityError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("Stopped. The same command goes on.", file=sys.stderr, flush=True)
        os._exit(130)  # An ordinary exit would wait for the agents' threads, which wait for the mailbox.
