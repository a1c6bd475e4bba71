"""What `trinity doctor` says of a run to come: its cost, and what its test can prove."""

from collections.abc import Mapping, Sequence

from trinity.cli.report import print_table
from trinity.config.project import Project
from trinity.core.statistics import cases_needed, detectable_gain
from trinity.core.text import counted, dollars, printable
from trinity.stages.pipeline.estimate import estimate
from trinity.stages.pipeline.forecast import OPEN_BUDGET, plans_by_cap
from trinity.stages.pipeline.trial import Trial

_GAINS, _TRIALS = (2, 5, 10, 20), (1, 3, 10)


def print_unestimated_work(project: Project) -> None:
    """Give the limits of a search for tasks and of a team's training, which the estimate leaves out."""
    if project.discover:
        most = f"{project.discover.turns} calls and {project.discover.searches} searches"
        print(f"\nThe search for tasks takes at most {most}. `trinity discover connect-test` tries it for real.")
        print("For an estimate that covers what it finds, list the tasks.toml of `trinity discover export` instead.")
    if project.team:
        count = project.team.instances * len(project.cohort("train")) * len(project.members)
        print(f"\nThe team's profile plays up to {count:,} episodes. What training adds is not estimated: set a cap.")


def print_cost(project: Project, openings: Mapping[str, float]) -> None:
    """Estimate a run without calling a model. `openings` has the tokens of each task's first request."""
    low, high = (estimate(project, openings, high=end) for end in (False, True))
    priced = f"{dollars(low.usd)} to {dollars(high.usd)}" if high.usd else "it is free"
    cost = "a price is unknown" if high.usd is None else priced
    print(f"\nA whole run: about {low.calls:,} to {high.calls:,} calls; {cost}.")
    print("  The low end has episodes of one step, and a short training. The high end runs everything to its limit.")
    print("  For a close figure, `trinity doctor --live` measures a few real calls.")
    if _exceeds_cap(project, low.calls, low.usd):
        print("  Warning: even the low end is above the cap, so the run will stop early.")
    elif plans_by_cap(project):
        print(f"  {OPEN_BUDGET}")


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
    print("This assumes that training uses its whole budget, with harnesses that cost what the trial's did.")
    for gap in trial.gaps:
        print(f"Warning: {gap}")
    if _exceeds_cap(project, calls, usd):
        print("Warning: that is above the cap, so training will be cut short.")
    if plans_by_cap(project):
        print(f"  {OPEN_BUDGET}")


def _exceeds_cap(project: Project, calls: int, usd: float | None) -> bool:
    amounts_and_caps = (calls, project.limits.max_calls), (usd or 0, project.limits.usd_cap)
    return any(cap is not None and amount > cap for amount, cap in amounts_and_caps)


def print_power(project: Project, test_cases: Sequence[int]) -> None:
    """Say how small a gain the test can show, given each task's number of test cases."""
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
    print("This assumes that a change breaks one case for every three that it fixes, and that two episodes of a case")
    print("disagree one time in five. Set evaluation.instances and each task's trials before the first test.")
