"""The steps that can follow a run, each in the words of the front end that it is taken from, and with its price.

Test cases serve one claim. So every step that ends in a new claim takes it on cases that no test has used.
"""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from trinity.config.task import PoolSizes
from trinity.core.notices import PROJECT, Command, Placeholder
from trinity.core.text import counted
from trinity.ledger.run import TESTS, stages_in
from trinity.reports.facts import RunFacts
from trinity.reports.verified import made_by_optimize
from trinity.reports.words import code, listed, named, sentences

#: Where the reader launches runs from. A run of `trinity.optimize` is always advised in Python.
FrontEnd = Literal["terminal", "form", "python"]
#: Settings, by their dotted names in a project file. "task" stands for each task.
Edits = Mapping[str, object]

#: The settings that `optimize` takes as arguments of their own. It takes the others in `settings`.
_ARGUMENTS = ("training.max_episodes", "limits.max_usd", "limits.max_calls", "task.examples")
_LEAST_EPISODES_A_TASK, _CAP_MARGIN = 100, 1.5
_NUMBERED = re.compile(r"(.*)-(\d{1,3})")


@dataclass(frozen=True)
class NextStep:
    title: str
    how: str
    price: str


@dataclass(frozen=True)
class StepCost:
    calls: float
    usd: float | None

    def __str__(self) -> str:
        """To about two significant figures, since it is an estimate."""
        calls = f"{_two_figures(self.calls):,.0f} calls"
        if not self.usd:
            return f"About {calls}"
        decimals = max(1 - math.floor(math.log10(self.usd)), 2 if self.usd < 10 else 0)
        return f"About ${self.usd:,.{decimals}f}, in {calls}"


class Advisor:
    """Words and prices each step that a diagnosis may choose."""

    def __init__(self, facts: RunFacts, front_end: FrontEnd) -> None:
        self._facts, self._project = facts, facts.project
        self._front_end: FrontEnd = "python" if made_by_optimize(facts.project) else front_end
        folder = facts.folder if facts.folder.name not in ("", "..") else facts.folder.resolve()
        # A run's earlier version is only an archive, so what follows it goes on from the run that holds it.
        is_archived = re.fullmatch(r"earlier-\d+", folder.name) and stages_in(holder := folder.resolve().parent)
        self._run, folder = (holder, holder) if is_archived else (facts.folder, folder)
        # Neither a run nor an export is overwritten, so "run-2" exports to "export-2", and is followed by "run-3".
        numbered = _NUMBERED.fullmatch(folder.name)
        self._export = f"export-{numbered[2]}" if numbered else "export"
        self._next_run = folder.parent / (f"{numbered[1]}-{int(numbered[2]) + 1}" if numbered else f"{folder.name}-2")

    def ship(self) -> NextStep:
        """The step after a win. A win on cases that were tested before has to be proven first."""
        if self._facts.looked_at:
            return self.prove(self._facts.test_size)
        command = code(Command("export", self._facts.folder, out=self._export).line)
        how = {
            "python": f'Call `result.export("{self._export}")`, and serve it with `trinity.load` or `trinity proxy`.',
            "terminal": f"Run {command}, and load that with `trinity.load` or serve it with `trinity proxy`.",
            "form": f"No form exports a run. On its machine, run {command}, and load that with `trinity.load`.",
        }
        return NextStep("Ship it", how[self._front_end], "Exporting is free")

    def prove(self, cases: int) -> NextStep:
        fresh = f"on {cases:,} fresh cases" + " a task" * (len(self._facts.results.tasks) > 1)
        # Neither `optimize` nor a project that searches for its tasks can test without training.
        if self._front_end == "python" or self._project.discover is not None:
            return self.train(f"Train again, and test {fresh}", cases=cases)
        cost, (preparation, edits) = self._cost(0, cases), self._fresh_cases(cases)
        export = self._facts.folder if self._facts.training else Placeholder("EXPORT")
        field = code(f"export = {export}") if self._facts.training else "the same `export`"
        fields = f"{field} and {code(f'out = {self._next_run}')}"
        launch = self._launch(Command("evaluate", export, PROJECT, out=self._next_run), fields)
        how = sentences(preparation, self._in_project_file(edits | self._raised_caps(cost)), launch)
        return NextStep(f"Test it {fresh}", how, f"{cost}, with no training")

    def train(
        self, title: str, first: str = "", edits: Edits | None = None, budget: float = 1, cases: int = 0
    ) -> NextStep:
        """A new run, after the user has done `first`. Its training has `budget` times this run's budget."""
        cases = cases or self._facts.test_size
        cost, (preparation, for_fresh_cases) = self._cost(budget, cases), self._fresh_cases(cases)
        edits = {**(edits or {}), **for_fresh_cases, **self._raised_caps(cost)}
        if self._front_end == "python":
            launch = f"Call `optimize` again with {listed(self._as_arguments(edits))}."
        else:
            launch = self._launch(Command("run", PROJECT, out=self._next_run), code(f"out = {self._next_run}"))
            launch = sentences(self._in_project_file(edits), launch)
        price = f"{cost}" + ", and training, which this run did not do" * (self._facts.training is None)
        return NextStep(title, sentences(first, preparation, launch), price)

    def train_longer(self, title: str) -> NextStep:
        settings, search = self._project.training, self._facts.training and self._facts.training.search
        if self._facts.counts_iterations or not search:
            return self.train(title, "", {"training.iterations": min(max(2 * settings.iterations, 1), 100)}, 2)
        least = _LEAST_EPISODES_A_TASK * len(self._project.cohort("train"))
        episodes = min(max(2 * max(search.episodes, settings.max_episodes or 0), least), 100_000)
        edits = {"training.max_episodes": episodes}
        if settings.max_proposals:
            edits["training.max_proposals"] = min(2 * settings.max_proposals, 1000)
        return self.train(title, "", edits, episodes / max(search.episodes, 1))

    def stronger_author(self) -> NextStep:
        project, python, here = self._project, self._front_end == "python", ""
        if project.training.proposer:
            title = "Let a model write the changes"
            first = f"{'Leave out `propose`' if python else 'Remove `training.proposer`'}, and name a strong model"
        else:
            title = "Use a stronger author"
            first = f"Name a stronger model than {code(project.model_for('author').model, 60)}"
            # In tokens, which the reader can multiply by the new author's price.
            if (used := self._facts.usage.by_role.get("author")) and used.tokens:
                here = f" (the author used {used.tokens:,} tokens here)"
        # A project with a second model must say which is the actor.
        edits = {} if python or project.roles.actor else {"roles.actor": project.model_name("actor")}
        where = "as `author`" if python else "under `[models]`, and make it `roles.author`"
        step = self.train(title, f"{first} {where}.", edits)
        return replace(step, price=f"{step.price}, and the new author's price{here}")

    def allow_examples(self, why: str) -> NextStep:
        caution = "The export then holds those cases, and shows them in other requests, so they must not be private."
        return self.train("Let it use your cases as examples", f"{why} {caution}", {"task.examples": True})

    def resume(self, title: str, first: str) -> NextStep:
        if "evaluate" in self._facts.stages:
            again = "Then launch the same evaluation again."
        elif self._front_end == "python":
            again = "Then make the same `optimize` call again."
        else:
            again = self._launch(Command("run", PROJECT, out=self._run), "the same `out`")
        return NextStep(title, f"{first} {again}", "No reply is paid for twice")

    def run_stage(self, name: str) -> NextStep:
        how = {
            "python": "Make the same `optimize` call again.",
            "terminal": f"Run {code(Command(name, PROJECT, out=self._run).line)}, or `trinity run` for all the rest.",
            "form": f"Launch the `{name}` form with {code(f'out = {self._run}')}, or `run` for all the rest.",
        }
        return NextStep(f"Go on with {name}", how[self._front_end], "No reply is paid for twice")

    def finish(self) -> list[NextStep]:
        """The step that ends training early, if training is under way and the front end can end it."""
        if self._front_end == "python" or "train" not in self._facts.stages or self._facts.training:
            return []
        how = "Add `--finish` to that command." if self._front_end == "terminal" else "Launch it with `finish` on."
        return [NextStep("Or test what it has so far", f"{how} That cannot be undone.", "Only the test is paid for")]

    def _launch(self, command: Command, fields: str) -> str:
        if self._front_end == "form":
            return f"Then launch the `{command.command}` form with {fields}."
        return f"Then run {code(command.line)}."

    def _fresh_cases(self, cases: int) -> tuple[str, dict[str, object]]:
        """What gives each task this many test cases that no run has used: what to do, and what to set."""
        project, supplies = self._project, self._facts.supplies
        lists, scarce = ([task for task in supplies if supplies[task] == kind] for kind in ("listed", "scarce"))
        widen = f"Make {named(scarce)} generate many more distinct cases." if scarce else ""
        edits: dict[str, object] = {"seed": project.seed + 1} if len(lists) < len(project.tasks) else {}
        if project.training.goal == "cost" and self._front_end != "python":  # A flag or a form may have set them.
            edits |= {"training.goal": "cost", "training.margin": project.training.margin}
        sized = [task for task in project.tasks if isinstance(task.split, PoolSizes)]
        if cases > self._facts.test_size and any(task.id not in lists for task in sized):
            edits["task.split.test"] = cases
        if cases > project.evaluation.instances and (lists or len(sized) < len(project.tasks)):
            edits["evaluation.instances"] = cases
        if not lists:
            return widen, edits
        if project.traffic_task:
            # Only a round knows which calls the runs before it had.
            is_round = self._next_run.name.startswith("round-")
            return "Record more traffic" + ("." if is_round else " in a new folder, and use that one."), edits
        splits = [project.task(name).split for name in lists]
        key = splits[0] if isinstance(splits[0], str) else "split"
        if any(split != key for split in splits):
            edits["task.split"] = key
        where = f" to {named(lists)}" * (len(project.tasks) > 1)
        marked = f"with the key {code(key)} set to `test`, and set it to `train` in the old ones"
        return sentences(widen, f"Add {counted(cases, 'new case')}{where} {marked}."), edits

    def _cost(self, budget: float, cases: int) -> StepCost:
        """Scale what this run spent: training by `budget`, where 0 is no training at all, and the test to `cases`."""
        overall = self._facts.metrics.overall
        # If no change was kept, this run's test played one arm, and the next will play two.
        test_scale = cases / max(self._facts.test_size, 1) * (2 if overall and overall.same_agent else 1)
        scales = {"train": budget} | dict.fromkeys(TESTS, test_scale)
        stages = [(scales.get(name, min(budget, 1)), each) for name, each in self._facts.usage.by_stage.items()]
        paid = [(scale, each) for scale, each in stages if scale]
        priced = all(each.monetary_cost is not None for _, each in paid)
        usd = sum(scale * (each.monetary_cost or 0) for scale, each in paid) if priced else None
        return StepCost(sum(scale * each.calls for scale, each in paid), usd)

    def _raised_caps(self, cost: StepCost) -> dict[str, object]:
        """New values for the caps that would stop a step of this cost."""
        limits, raised = self._project.limits, dict[str, object]()
        usd, calls = _CAP_MARGIN * (cost.usd or 0), _CAP_MARGIN * cost.calls
        if limits.usd_cap is not None and usd > limits.usd_cap:
            raised["limits.max_usd"] = _two_figures(limits.usd_cap + usd)
        if limits.max_calls is not None and calls > limits.max_calls:
            raised["limits.max_calls"] = int(_two_figures(calls))
        return raised

    def _in_project_file(self, edits: Edits) -> str:
        each = "the task's" if len(self._project.tasks) == 1 else "each such task's"
        settings = [
            f"{each} " * name.startswith("task.") + code(f"{name.removeprefix('task.')} = {json.dumps(value)}")
            for name, value in edits.items()
        ]
        return f"In the project file, set {listed(settings)}." if settings else ""

    def _as_arguments(self, edits: Edits) -> list[str]:
        arguments, tables = dict[str, object](), dict[str, dict[str, object]]()
        for name, value in edits.items():
            table, _, key = name.rpartition(".")
            (arguments if name in _ARGUMENTS or not table else tables.setdefault(table, {}))[key] = value
        arguments |= ({"settings": tables} if tables else {}) | {"out": str(self._next_run)}
        return [
            code(f"{name}={value if value is True else json.dumps(value, ensure_ascii=False)}")
            for name, value in arguments.items()
        ]


def _two_figures(number: float) -> float:
    return float(f"{number:.2g}")
