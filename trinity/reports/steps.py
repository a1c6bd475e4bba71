"""The steps that can follow a run, each in the words of the place that it is taken from, and with its price.

Test cases serve one claim. So every step that ends in a new claim takes it on cases that no test has used.
"""

import json
import math
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from trinity.config.project import Project
from trinity.config.task import PoolSizes
from trinity.core.text import counted
from trinity.ledger.run import TESTS
from trinity.reports.facts import supplies_of
from trinity.reports.metrics import Metrics
from trinity.reports.verified import VerifiedRun
from trinity.reports.words import code, listed, named

#: Where the reader launches runs from. A run of `trinity.optimize` is always advised in Python.
Surface = Literal["terminal", "form", "python"]
#: By their dotted names in a project file. "task" stands for each task.
Edits = Mapping[str, object]

_ARGUMENTS = ("training.max_episodes", "limits.max_usd", "limits.max_calls", "task.examples")
_LEAST_EPISODES_A_TASK, _CAP_MARGIN = 100, 1.5
_NUMBERED = re.compile(r"(.*)-(\d{1,3})")


@dataclass(frozen=True)
class NextStep:
    title: str
    how: str
    price: str


@dataclass(frozen=True)
class Outlay:
    calls: float
    usd: float | None

    def __str__(self) -> str:
        calls = f"{float(f'{self.calls:.2g}'):,.0f} calls"
        if not self.usd:
            return f"About {calls}"
        return f"About ${self.usd:,.{max(1 - math.floor(math.log10(self.usd)), 2 * (self.usd < 10))}f}, in {calls}"


class Advisor:
    def __init__(self, source: VerifiedRun, project: Project, metrics: Metrics, surface: Surface) -> None:
        self._source, self._project, self._usage = source, project, metrics.model_usage
        self._surface: Surface = "python" if source.is_optimized else surface
        self._run = Path(source.name)
        #: For one task.
        self.tested = max((len(task.pairs) + task.left_out for task in source.results.tasks), default=0)
        self._arms = 1 if (overall := metrics.runs[0].overall) and overall.same_agent else 2

    def ship(self) -> NextStep:
        # An export is never overwritten, so each run of a series has a folder of its own.
        folder = "export" + (f"-{numbered[2]}" if (numbered := _NUMBERED.fullmatch(self._run.name)) else "")
        command = code(f"trinity export {shlex.quote(str(self._run))} --out {folder}")
        how = {
            "python": f'Call `result.export("{folder}")`, and serve it with `trinity.load` or `trinity proxy`.',
            "terminal": f"Run {command}, and load that with `trinity.load` or serve it with `trinity proxy`.",
            "form": f"No form exports a run. On its machine, run {command}, and load that with `trinity.load`.",
        }
        return NextStep("Ship it", how[self._surface], "Exporting is free")

    def prove(self, cases: int) -> NextStep:
        title = f"Test it on {cases:,} fresh cases" + " a task" * (len(self._source.results.tasks) > 1)
        # Neither `optimize` nor a project that searches for its tasks can test without training.
        if self._surface == "python" or self._project.discover is not None:
            return self._train_again(title.replace("Test it", "Train again, and test"), "", {}, cases=cases)
        outlay = self._outlay(0, cases)
        preparation, edits = self._fresh(cases)
        export = str(self._run) if self._source.training else "EXPORT"
        command = shlex.join(["trinity", "evaluate", export, "PROJECT", "--out", self._next_out()])
        launch = {
            "terminal": f"run {code(command)}",
            "form": f"launch the `evaluate` form with {code(f'export = {export}')} and {self._out_field()}",
        }
        how = f"{preparation.strip()} {self._in_file(edits | self._caps(outlay))} Then {launch[self._surface]}."
        return NextStep(title, how.strip(), f"{outlay}, with no training")

    def search_longer(self, title: str = "Search for longer") -> NextStep:
        training, done = self._project.training, self._source.training
        if done is None or done.search is None:
            return self._train_again(title, "", {"training.iterations": min(max(2 * training.iterations, 1), 100)}, 2)
        played = done.search.episodes
        least = _LEAST_EPISODES_A_TASK * len(self._project.cohort("train"))
        episodes = min(max(2 * max(played, training.max_episodes or 0), least), 100_000)
        proposals = {"training.max_proposals": min(2 * most, 1000)} if (most := training.max_proposals) else {}
        return self._train_again(title, "", {"training.max_episodes": episodes} | proposals, episodes / max(played, 1))

    def stronger_author(self) -> NextStep:
        author, python = code(self._project.model_for("author").model, 60), self._surface == "python"
        if self._project.training.proposer:
            own = "Leave out `propose`" if python else "Remove `training.proposer`"
            title, first = "Let a model write the changes", f"{own}, and name a strong model"
        else:
            title, first = "Use a stronger author", f"Name a stronger model than {author}"
        # A project with a second model must say which is the actor.
        edits = {} if python or self._project.roles.actor else {"roles.actor": self._project.model_name("actor")}
        where = "as `author`" if python else "under `[models]`, and make it `roles.author`"
        step = self._train_again(title, f"{first} {where}.", edits)
        used = self._usage.by_role.get("author")
        tokens = used.input_tokens + used.output_tokens if used else 0
        here = f" (the author used {tokens:,} tokens here)" * bool(tokens and not self._project.training.proposer)
        return NextStep(title, step.how, f"{step.price}, and the new author's price{here}")

    def allow_examples(self, why: str) -> NextStep:
        caution = "The export then holds those cases, and shows them in other requests, so they must not be private."
        return self._train_again("Let it use your cases as examples", f"{why} {caution}", {"task.examples": True})

    def mend(self, title: str, first: str, edits: Edits | None = None) -> NextStep:
        return self._train_again(title, first, edits or {})

    def resume(self, title: str, first: str) -> NextStep:
        again = {
            "python": "make the same `optimize` call again",
            "terminal": f"run {code(shlex.join(['trinity', 'run', 'PROJECT', '--out', str(self._run)]))}",
            "form": "launch the `run` form with the same `out`",
        }
        if "evaluate" in self._source.stages:
            again = dict.fromkeys(again, "launch the same evaluation again")
        return NextStep(title, f"{first} Then {again[self._surface]}.", "No reply is paid for twice")

    def finish(self) -> list[NextStep]:
        if self._surface == "python" or "train" not in self._source.stages or self._source.training:
            return []
        how = "Add `--finish` to that command." if self._surface == "terminal" else "Launch it with `finish` on."
        return [NextStep("Or test what it has so far", f"{how} That cannot be undone.", "Only the test is paid for")]

    def _train_again(self, title: str, first: str, own: Edits, budget: float = 1, cases: int = 0) -> NextStep:
        outlay = self._outlay(budget, cases or self.tested)
        preparation, edits = self._fresh(cases or self.tested)
        edits = {**own, **edits, **self._caps(outlay)}
        if self._surface == "python":
            launch = f"Call `optimize` again with {listed(self._arguments(edits))}."
        elif self._surface == "form":
            launch = f"{self._in_file(edits)} Then launch the `run` form with {self._out_field()}."
        else:
            command = shlex.join(["trinity", "run", "PROJECT", "--out", self._next_out()])
            launch = f"{self._in_file(edits)} Then run {code(command)}."
        price = f"{outlay}" + ", and training, which this run did not do" * (self._source.training is None)
        return NextStep(title, " ".join(filter(None, map(str.strip, [first, preparation, launch]))), price)

    def _fresh(self, cases: int) -> tuple[str, dict[str, object]]:
        """What gives each task this many test cases that no run has used: a sentence, and settings."""
        project, supplies = self._project, supplies_of(self._source)
        fixed, scarce = ([task for task in supplies if supplies[task] == kind] for kind in ("listed", "scarce"))
        widen = f"Make {named(scarce)} generate many more distinct cases. " * bool(scarce)
        edits: dict[str, object] = {"seed": project.seed + 1} if len(fixed) < len(project.tasks) else {}
        sized = [task for task in project.tasks if isinstance(task.split, PoolSizes)]
        if cases > self.tested and any(task.id not in fixed for task in sized):
            edits["task.split.test"] = cases
        if cases > project.evaluation.instances and (fixed or len(sized) < len(project.tasks)):
            edits["evaluation.instances"] = cases
        if not fixed:
            return widen, edits
        splits = [project.task(name).split for name in fixed]
        key = splits[0] if isinstance(splits[0], str) else "split"
        edits |= {} if all(split == key for split in splits) else {"task.split": key}
        where = f" to {named(fixed)}" * (len(project.tasks) > 1)
        marked = f"with the key {code(key)} set to `test`, and set it to `train` in the old ones"
        return f"{widen}Add {counted(cases, 'new case')}{where} {marked}.", edits

    def _outlay(self, budget: float, cases: int) -> Outlay:
        """Scale what this run spent: training by `budget`, where 0 is none at all, and the test to `cases`."""
        scales = {"train": budget} | dict.fromkeys(TESTS, cases / max(self.tested, 1) * 2 / self._arms)
        stages = [(scales.get(name, min(budget, 1)), each) for name, each in self._usage.by_stage.items()]
        paid = [(scale, each) for scale, each in stages if scale]
        priced = all(each.monetary_cost is not None for _, each in paid)
        usd = sum(scale * (each.monetary_cost or 0) for scale, each in paid) if priced else None
        return Outlay(sum(scale * each.calls for scale, each in paid), usd)

    def _caps(self, outlay: Outlay) -> dict[str, object]:
        """The caps that would stop the step, raised."""
        limits, raised = self._project.limits, dict[str, object]()
        if limits.usd_cap is not None and _CAP_MARGIN * (outlay.usd or 0) > limits.usd_cap:
            raised["limits.max_usd"] = float(f"{limits.usd_cap + _CAP_MARGIN * (outlay.usd or 0):.2g}")
        if limits.max_calls is not None and _CAP_MARGIN * outlay.calls > limits.max_calls:
            raised["limits.max_calls"] = int(float(f"{_CAP_MARGIN * outlay.calls:.2g}"))
        return raised

    def _in_file(self, edits: Edits) -> str:
        each = "the task's" if len(self._project.tasks) == 1 else "each such task's"
        settings = [
            f"{each} " * name.startswith("task.") + code(f"{name.removeprefix('task.')} = {json.dumps(value)}")
            for name, value in edits.items()
        ]
        return f"In the project file, set {listed(settings)}." if settings else ""

    def _arguments(self, edits: Edits) -> list[str]:
        arguments, tables = dict[str, object](), dict[str, dict[str, object]]()
        for name, value in edits.items():
            table, _, key = name.rpartition(".")
            (arguments if name in _ARGUMENTS or not table else tables.setdefault(table, {}))[key] = value
        arguments |= ({"settings": tables} if tables else {}) | {"out": self._next_out()}
        texts = {
            name: "True" if value is True else json.dumps(value, ensure_ascii=False)
            for name, value in arguments.items()
        }
        return [code(f"{name}={text}") for name, text in texts.items()]

    def _out_field(self) -> str:
        return code(f"out = {self._next_out()}")

    def _next_out(self) -> str:
        run = self._run if self._run.name not in ("", "..") else self._run.resolve()
        numbered = _NUMBERED.fullmatch(run.name)
        return str(run.parent / (f"{numbered[1]}-{int(numbered[2]) + 1}" if numbered else f"{run.name}-2"))
