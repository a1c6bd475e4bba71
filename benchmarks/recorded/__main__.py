"""Measures `goal="cost"` on hosted models' recorded replies, beside a prompt-only router and a FrugalGPT cascade.

    python -m benchmarks.recorded FOLDER [--tasks NAME...] [--arms NAME...] [--seeds N...] [--jobs N]

FOLDER holds three files of replies and their grades:

- function_calls.jsonl.gz, 1,240 cases of Berkeley's BFCL: HuanzhiMao/BFCL-Result at b4adfc9, folder 2024-08-11, and
  ShishirPatil/gorilla at de8307b.
- knowledge.jsonl.gz, 2,000 of MMLU-Pro (Wang et al.): a sample of eval_results in TIGER-AI-Lab/MMLU-Pro at f418b11.
- maths.jsonl.gz, 721 of ZeroEval (Lin et al.): result_dirs/math-l5 in WildEval/ZeroEval at 8c1485e, with questions from
  MATH (Hendrycks et al.).

A row has `messages`, perhaps `tools`, and for each model under `replies` its `text`, `tool_calls`, `correct`,
`input_tokens`, `output_tokens` and `usd`. The last two files count four characters as a token, at list prices.

Today's model is the one that is best on the whole file. A seed splits the cases into 20% practice, 40% gate and 40%
test, the same for every arm. Seeds 0 to 4 are for the published figures. Develop on seeds from 100. Both
baselines take their cheapest setting within a point in cross-validation. Trinity's arm takes half an hour of CPU.
"""

import argparse
import gc
import os
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean, geometric_mean

from benchmarks.recorded.baselines import frugal_cascade, prompt_router
from benchmarks.recorded.data import Recordings
from benchmarks.recorded.families import FAMILIES
from benchmarks.recorded.trinity_arm import optimize

TASKS = ("function_calls", "knowledge", "maths")
#: Each takes the recordings and a split, and returns an `Outcome` on the test cases.
ARMS = {"trinity": optimize, "router": prompt_router, "frugal": frugal_cascade}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--arms", nargs="+", choices=ARMS | FAMILIES, default=[*ARMS])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(5))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments, means, seconds = parser.parse_args(), defaultdict(list), 0
    with ProcessPoolExecutor(arguments.jobs) as workers:
        running = {
            (arm, task): [workers.submit(run, arguments.folder, task, arm, seed) for seed in arguments.seeds]
            for arm in arguments.arms
            for task in arguments.tasks
        }
        for (arm, _), runs in running.items():
            outcomes, times = zip(*(each.result() for each in runs), strict=True)
            means[arm].append((fmean(each.cost_ratio for each in outcomes), fmean(each.gain for each in outcomes)))
            seconds += sum(times)
    print(f"\n| arm | {' | '.join(arguments.tasks)} | all |\n" + "|---" * (len(arguments.tasks) + 2) + "|")
    for arm, cells in means.items():
        overall = geometric_mean(ratio for ratio, _ in cells), fmean(gain for _, gain in cells)
        print(f"| {arm} | {' | '.join(cell(*each) for each in [*cells, overall])} |")
    print(f"\n{seconds:.0f} CPU seconds")


def run(folder, task, arm, seed):
    """Return one arm's outcome on one split, and the CPU seconds that it took."""
    began, recordings = time.process_time(), Recordings(folder / f"{task}.jsonl.gz")
    # Otherwise the collector searches all the recordings for cycles, again and again.
    gc.collect()
    gc.freeze()
    gc.set_threshold(20_000)
    found = (ARMS | FAMILIES)[arm](recordings, recordings.split(seed))
    gc.unfreeze()
    print(f"{task} {arm} seed {seed}: {cell(found.cost_ratio, found.gain)} {found.remark}", flush=True)
    return found, time.process_time() - began


def cell(cost_ratio, gain):
    return f"{cost_ratio:.3f} ({100 * gain:+.1f})"


if __name__ == "__main__":
    main()
