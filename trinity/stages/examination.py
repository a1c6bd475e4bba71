"""All that can be told of a project's tasks without a model: the contract, the pools, the logs, and advice."""

from dataclasses import dataclass, field
from pathlib import Path

from trinity.adapters.advice import Advice
from trinity.adapters.check import check_tasks
from trinity.config.project import Project
from trinity.config.task import Task
from trinity.core.errors import BadInput
from trinity.runtime.episode import Pool
from trinity.runtime.host import Host, open_host
from trinity.stages.discover.dealing import deal_task, dealt_before
from trinity.stages.discover.logs import usable_logs


@dataclass
class Report:
    task: str
    #: What would stop a run.
    problem: str | None
    warnings: list[str] = field(default_factory=list)
    facts: list[str] = field(default_factory=list)
    test_cases: int = 0

    def lines(self) -> list[str]:
        first = f"FAIL  {self.task}: {self.problem}" if self.problem else f"ok    {self.task}: {'; '.join(self.facts)}"
        return [first, *(f"warn  {self.task}: {text}" for text in self.warnings)]


async def examine(project: Project, folder: Path) -> list[Report]:
    async with open_host(project, folder) as host:
        problems, owners = await check_tasks(host.environments, project.tasks), dealt_before(host.project)
        reports = [Report(task.id, problems[task.id]) for task in project.tasks]
        for task, report in zip(project.tasks, reports, strict=True):
            if report.problem is None:
                try:
                    await _look_closer(host, task, owners, report)
                except BadInput as error:
                    report.problem = str(error).removeprefix(f"tasks[{task.id}]: ")
        return reports


async def _look_closer(host: Host, task: Task, owners: dict[str, Pool], report: Report) -> None:
    environment = host.environments.of(task)
    report.warnings += await (advice := Advice(environment)).gather()
    pools, warnings = await deal_task(host.project, environment, owners)
    report.warnings += [f"it {text.removeprefix(f'{task.id} ')}" for text in warnings.values()]
    report.test_cases = len(pools.test)
    report.facts += [f"cases: {pools.sizes}", f"{advice.step_seconds * 1000:.3g} ms a step"]
    if task.logs:
        usable, withheld = await usable_logs(environment, host.environments.folder / task.logs, pools)
        report.facts.append(f"{len(usable)} logs are usable, and {withheld} are of sealed cases")
