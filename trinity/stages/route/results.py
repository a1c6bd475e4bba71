"""What the sealed test found."""

from trinity.config.project import Cohort
from trinity.core.data import Record
from trinity.stages.output import Output, readable


class Pair(Record):
    """Both arms on one test case: did each win?"""

    case: str
    base: bool
    trained: bool


class TaskResult(Record):
    task: str
    cohort: Cohort
    harness: str
    #: The modules that said anything in the test, each with the number of episodes in which it did.
    spoke: dict[str, int]
    pairs: tuple[Pair, ...]
    #: Pairs with a technical failure in either arm.
    left_out: int


class Results(Output):
    tasks: tuple[TaskResult, ...]

    def files(self) -> dict[str, bytes]:
        return {"test-results.json": readable(self)}
