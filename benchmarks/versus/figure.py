"""The comparison as tables and a plot.

python -m benchmarks.versus.figure PLOT.svg OUT [OUT ...]
"""

import json
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean

import matplotlib.pyplot as plot

from trinity.config.loading import load_project
from trinity.reports.scores import score_of
from trinity.reports.words import percent, points, span

COLOURS = {"Trinity": "#0b6e4f", "GEPA": "#b4451f", "Trinity without worlds": "#2a6fb0"}


def results_in(out):
    """By arm and budget, a point for each seed. Every arm must have every seed."""
    found = defaultdict(dict)
    for file in sorted(out.glob("seed-*/*.json")):
        for point in json.loads(file.read_text()):
            found[point["arm"], point["budget"]][file.parent.name] = point
    if short := [arm for arm, seeds in found.items() if seeds.keys() != found["bare", 0].keys()]:
        sys.exit(f"{out} lacks a seed of {short[0][0]}. Run the benchmark again to finish it.")
    return dict(sorted(found.items(), key=lambda item: (item[0][1] > 0, item[0][0].lower(), item[0][1])))


def against(base, other, tasks):
    """Matched cases, with the seeds of a task pooled."""
    return score_of(
        [
            [(won, other[seed]["won"][task][case]) for seed in base for case, won in base[seed]["won"][task].items()]
            for task in tasks
        ]
    )


def print_table(found, cohorts):
    tasks, bare = [task for own in cohorts.values() for task in own], found["bare", 0]
    last = max(budget for _, budget in found)
    header = ["arm", "budget", "actor calls", "author tokens", "success", "gain", *cohorts, f"against GEPA at {last}"]
    print(f"| {' | '.join([*header, 'gain by seed'])} |\n" + "|---" * (len(header) + 1) + "|")
    for (arm, budget), seeds in found.items():
        gain, lead = against(bare, seeds, tasks), against(found["GEPA", last], seeds, tasks)
        spent = [f"{fmean(each[name] for each in seeds.values()):,.0f}" for name in ("actor_calls", "author_tokens")]
        row = [arm, budget, *spent, percent(gain.trained), f"{points(gain.gain)} ({span(gain)})"]
        row += [points(against(bare, seeds, own).gain) for own in cohorts.values()]
        row += [f"{points(lead.gain)} ({span(lead)})"]
        row += [", ".join(points(against({seed: bare[seed]}, seeds, tasks).gain) for seed in bare)]
        print(f"| {' | '.join(map(str, row))} |")


def draw(axes, found, tasks, title):
    bare, curves = found["bare", 0], defaultdict(list)
    for (arm, budget), seeds in found.items():
        curves[arm].append((budget, against(bare, seeds, tasks)))
    floor, last = curves.pop("bare")[0][1].base, max(budget for _, budget in found)
    axes.axhline(100 * floor, color="grey", linewidth=1, label="bare")
    for number, (arm, curve) in enumerate(curves.items()):
        if not curve[0][0]:
            axes.axhline(100 * curve[0][1].trained, color="grey", linestyle=(":", "--")[number % 2], label=arm)
            continue
        rows = [(0, 100 * floor, 0, 0)] * (len(curve) > 1)
        for budget, score in curve:
            below, above = (100 * abs(min(max(floor + end, 0), 1) - score.trained) for end in score.interval)
            rows.append((budget + (number - 3) * last / 120, 100 * score.trained, below, above))
        calls, success, *errors = zip(*rows, strict=True)
        axes.errorbar(calls, success, errors, marker="o", capsize=3, label=arm, color=COLOURS.get(arm, "#7a5195"))
    axes.set(title=title, xlabel="budget of actor calls", ylabel="sealed success, %", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(fontsize=8, frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.16))


def main(file, *folders):
    figure, [panels] = plot.subplots(1, len(folders), figsize=(5 * len(folders), 4.4), squeeze=False)
    for axes, out in zip(panels, map(Path, folders), strict=True):
        found, project = results_in(out), load_project(out)[0]
        played = next(iter(found["bare", 0].values()))["won"]
        cohorts = {
            name: [task.id for task in project.cohort(name) if task.id in played] for name in ("train", "unseen")
        }
        title = f"{'Strong' if (out / 'mailbox').exists() else 'Embedded'} author, {len(played)} tasks"
        print(f"\n{title}\n")
        print_table(found, cohorts)
        draw(axes, found, [*played], title)
    with plot.rc_context({"svg.fonttype": "none", "svg.hashsalt": "trinity"}):
        figure.savefig(file, bbox_inches="tight", metadata={"Date": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
