"""The plan file, which fixes tasks, arms, budgets and seeds before any result."""

from pathlib import Path
from typing import Literal, get_args

from pydantic import Field

from benchmarks.plan_file import PlanFile
from trinity.core.data import Record

PLAN = Path(__file__).with_name("plan.toml")
Arm = Literal["bare", "one-shot", "gepa-prompt", "gepa-code", "trinity", "bare-equal-tokens", "modules-only"]
ARMS = get_args(Arm)
BARE, ONE_SHOT, GEPA_PROMPT, GEPA_CODE, TRINITY, EQUAL_TOKENS, MODULES_ONLY = ARMS
#: Trinity's arm, run again after its first result on the same sealed cases was known.
AGAIN = "trinity-again"
#: The shares of its budget at which an arm that searches was tested. Only Trinity's stored first look has a half.
HALF, FULL = 0.5, 1.0


class ActorPlan(Record):
    model: str
    int8: bool


class SearchPlan(Record):
    gepa_minibatch: int = Field(ge=1)
    #: In multiples of the validation set: the episodes that GEPA's authors advise, and the most that any arm plays.
    advised_passes: int = Field(ge=1)
    most_passes: int = Field(ge=1)
    most_proposals: int = Field(ge=1)


class TaskPlan(Record):
    description: str
    system_prompt: str
    max_tokens: int = Field(ge=1)
    training_rows: int = Field(ge=1)
    validation_cases: int = Field(ge=1)
    sealed_cases: int = Field(ge=1)
    #: What each arm that searches may spend before its sealed test, input and output together.
    actor_tokens: int = Field(ge=1)


class Plan(PlanFile):
    seed: int
    arms: tuple[Arm, ...]
    #: Every author reads it, after the task's description.
    advice: str
    transfer_cases: int = Field(ge=1)
    actor: ActorPlan
    search: SearchPlan
    tasks: dict[Literal["banking77", "gsm8k", "bfcl"], TaskPlan]
