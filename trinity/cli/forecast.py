"""What `trinity doctor` says of a run to come: its cost, and what its test can prove."""

import math
from collections.abc import Mapping, Sequence

from trinity.cli.text import print_table
from trinity.config.project import Project
from trinity.core.statistics import cases_needed, detectable_gain
from trinity.core.text import counted, dollars, printable
from trinity.stages.pipeline.estimate import estimate
from trinity.stages.pipeline.forecast import OPEN_BUDGET, plans_by_cap
from trinity.stages.pipeline.trial import Trial

_GAINS, _TRIALS = (2, 5, 10, 20), (1, 3, 10)


def print_cost(project: Project, openings: Mapping[str, float]) -> None:
    low, high = (estimate(project, openings, high=end) for end in (False, True))
    priced = f"{dollars(low.usd)} to {dollars(high.usd)}" if high.usd else "it is free"
    cost = "a price is unknown" if high.usd is None else priced
    print(f"\nA whole run: about {low.calls:,} to {high.calls:,} calls; {cost}.")
    print("  The low end has episodes of one step, and a short training. The high end runs everything to its limit.")
    print("  For a close figure, `trinity doctor --live` measures a few real calls.")
    calls, usd = _caps(project)
    if low.calls > calls or (low.usd or 0) > usd:
        print("  Warning: even the low end is above the cap, so the run will stop early.")
    else:
        _print_open_budget(project)


def print_trial(project: Project, trial: Trial) -> None:
    print(f"\nThe trial played {counted(trial.episodes, 'episode')}. Tokens are means for one call.")
    rows = [
        [role, str(calls), *("unknown" if each is None else f"{each:,.0f}" for each in tokens), dollars(usd)]
        for role, calls, *tokens, usd in trial.roles
    ]
    print_table(["role", "calls", "input", "output", "thinking", "dollars"], rows)
    for reason, count in trial.faults:
        print(printable(f"Warning: {counted(count, 'episode')}: {reason}"))
    parts = trial.estimate.values()
    calls, known = sum(part.calls for part in parts), [part.usd for part in parts if part.usd is not None]
    usd = sum(known) if known else None
    print(f"\nA whole run: about {calls:,} calls; {'a price is unknown' if usd is None else dollars(usd)}.")
    rows = [[name, f"{part.calls:,}", dollars(part.usd)] for name, part in trial.estimate.items()]
    print_table(["part", "calls", "dollars"], rows)
    print("This takes training to use its whole budget, with harnesses that cost what the trial's did.")
    for gap in trial.gaps:
        print(f"Warning: {gap}")
    most_calls, most_usd = _caps(project)
    if calls > most_calls or (usd or 0) > most_usd:
        print("Warning: that is above the cap, so training will be cut short.")
    _print_open_budget(project)


def _caps(project: Project) -> tuple[float, float]:
    calls, usd = (math.inf if cap is None else cap for cap in (project.limits.max_calls, project.limits.usd_cap))
    return calls, usd


def _print_open_budget(project: Project) -> None:
    if plans_by_cap(project):
        print(f"  {OPEN_BUDGET}")


def print_power(project: Project, test_cases: Sequence[int]) -> None:
    each, tasks, trials = min(test_cases), len(test_cases), min(task.trials for task in project.tasks)
    print(f"The least gain that {each} instances a task reveal in 4 runs of 5, if the bare agent wins half:")
    for where, gain in (("overall", detectable_gain(each * tasks)), ("on one task", detectable_gain(each, tasks))):
        size = "over 50 points, which needs a weaker bare agent" if gain is None else f"{round(100 * gain)} points"
        print(f"  {where}: {size}")
    if typical := next((gain for gain in range(1, 31) if cases_needed(gain / 100, trials) <= each * tasks), None):
        print(f"  overall, for the steadier agent below, with {counted(trials, 'trial')}: {typical} points")
    print("  A smaller gain is still delivered, and called unproven.")


def print_cases_needed(wanted: float | None) -> None:
    print("\nTest cases, over all tasks, that a gain needs to show in 4 runs of 5:")
    rows = [
        [f"{gain:g} points", *(f"{cases_needed(gain / 100, trials):,}" for trials in _TRIALS)]
        for gain in ([wanted] if wanted else _GAINS)
    ]
    print_table(["gain", *(f"with {counted(trials, 'trial')}" for trials in _TRIALS)], rows)
    print("This assumes that a change breaks one case for every three that it mends, and that two episodes of a case")
    print("disagree one time in five. Set evaluation.instances and each task's trials before the first test.")
