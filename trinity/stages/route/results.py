"""What the sealed test found."""

from trinity.config.plan import Plan, skill_file
from trinity.config.task import Cohort
from trinity.core.data import Record, readable
from trinity.stages.output import Output


class Pair(Record):
    """Both arms on one test case: did each win?"""

    case: str
    base: bool
    trained: bool


class ArmResult(Record):
    """A further arm, on the cases that it has a score for."""

    name: str
    won: dict[str, bool]
    #: The actor's mean for one episode. None if unknown.
    tokens: float | None


class TaskResult(Record):
    task: str
    cohort: Cohort
    #: Its name.
    harness: str
    #: The modules that said anything in the test, each with the number of episodes in which it did.
    spoke: dict[str, int]
    pairs: tuple[Pair, ...]
    #: Pairs with a technical failure in either arm.
    left_out: int
    benchmark: str | None = None
    #: The hashes of the chosen harness, and of the choice as it was recorded before the test.
    harness_id: str | None = None
    prediction: str | None = None
    skill: str = ""
    #: The hash of the harness with its skill, as the trained episodes name it.
    played: str | None = None
    arms: tuple[ArmResult, ...] = ()


class Results(Output):
    tasks: tuple[TaskResult, ...]
    plans: tuple[Plan, ...] = ()

    def files(self) -> dict[str, bytes]:
        plans = {f"routing-plan-{plan.split}.json": readable(plan) for plan in self.plans}
        skills = {
            f"skills/{skill_file(task.benchmark or task.task, task.harness_id or '')}": task.skill.encode()
            for task in self.tasks
            if task.skill
        }
        return {"test-results.json": readable(self)} | plans | skills
