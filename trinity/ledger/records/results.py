"""What a sealed test found, of a harness or of a team, and which cases it used up."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Literal

from pydantic import Field

from trinity.config.plan import Plan, skill_file
from trinity.config.project import Project
from trinity.config.task import Cohort
from trinity.config.team import TEAM_FILE, WEIGHTS_FILE, SavedTeam
from trinity.core.data import Record, digest, readable
from trinity.core.model import Reply
from trinity.harness.module import BARE, Harness, Site
from trinity.harness.router import Candidate, PastRecord, Routing
from trinity.harness.teams.crew import TeamRole
from trinity.ledger.records.episodes import StageOutput

#: The base arm's name, if it has a harness.
TODAY = "today"
#: The names of arms. The base arm is stored as "bare" even if it has a harness.
BARE_ARM, ROUTED, HINDSIGHT, HELD_OUT = "bare", "routed", "oracle (hindsight)", "oracle (held out)"
#: With a module's id, the name of the arm that lacks that module.
WITHOUT = "without "
PROMPTED = "prompted conductor"


class Pair(Record):
    """Both arms on one test case: whether each won, or else its mean value from 0 to 1."""

    case: str
    base: bool | float
    trained: bool | float


class ArmResult(Record):
    """One arm's results, on the cases that it has a score for."""

    name: str
    #: By case, as in a Pair.
    won: dict[str, bool | float]
    #: The actor's means for one episode, with shared replies counted. None if unknown.
    tokens: float | None
    usd: float | None = Field(default=None, exclude_if=lambda usd: usd is None)


class Repeats(Record):
    """pass^k: the share of the pairs' cases that each arm won in all of their k trials."""

    trials: int
    base: float
    trained: float


class OfferEvidence(Record):
    """A harness that the router was offered, and what it was told of it."""

    name: str
    harness: str
    #: Those that name the routed task are from practice episodes on it. The others are from similar tasks.
    records: tuple[PastRecord, ...]
    #: What its modules say as the task begins.
    remark: str = ""


class RoutingEvidence(Record):
    """Why a task got its harness."""

    #: Model-written, unless the router was not asked or gave no answer.
    reason: str
    #: How the task begins. Images are given by their hashes.
    opening: str
    images: tuple[str, ...]
    offers: tuple[OfferEvidence, ...]


class TaskResult(Record):
    """One task's sealed test."""

    task: str
    cohort: Cohort
    #: The name of the chosen harness.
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
    #: For a graded task, the scores that the values 0 and 1 stand for.
    score_range: tuple[float, float] | None = Field(default=None, exclude_if=lambda ends: ends is None)
    repeats: Repeats | None = Field(default=None, exclude_if=lambda repeats: repeats is None)
    #: The hash of the harness that the base arm played: the one that the user runs today.
    baseline: str = Field(default=BARE, exclude_if=lambda harness: harness == BARE)
    #: For each case that is not independent of some others, a name that they share. Together they count as one case.
    groups: dict[str, str] = Field(default_factory=dict, exclude_if=lambda groups: not groups)
    #: None where there was no choice to make, or training made it.
    routing: RoutingEvidence | None = Field(default=None, exclude_if=lambda evidence: evidence is None)


class Results(StageOutput):
    tasks: tuple[TaskResult, ...]
    plans: tuple[Plan, ...] = ()
    #: How many different tests these cases have served. Every claim is corrected for that number.
    looks: int = Field(default=1, exclude_if=lambda count: count == 1)
    #: If the goal is cost: the largest loss of score, from 0 to 1, that a cheaper harness may have.
    margin: float | None = Field(default=None, exclude_if=lambda margin: margin is None)

    @property
    def base_arm(self) -> str:
        """What reports call the arm that the trained agent is compared with."""
        return BARE if all(task.baseline == BARE for task in self.tasks) else TODAY

    def files(self) -> dict[str, bytes]:
        plans = {f"routing-plan-{plan.split}.json": readable(plan) for plan in self.plans}
        skills = {
            f"skills/{skill_file(task.benchmark or task.task, task.harness_id or '')}": task.skill.encode()
            for task in self.tasks
            if task.skill
        }
        return {"test-results.json": readable(self)} | plans | skills


class VersionResults(StageOutput):
    """A comparison. Each version after the first has its results against that one, as if of a sealed test."""

    names: tuple[str, ...]
    results: tuple[Results, ...]
    #: Those that were played, by their hashes.
    harnesses: dict[str, Harness]

    def files(self) -> dict[str, bytes]:
        return {"test-results.json": self.model_dump_json(indent=1, exclude={"harnesses"}).encode() + b"\n"}


class SealedTestUse(Record):
    """What one sealed test was taken on. These are compared to find a second look at the same cases."""

    version: Literal[1, 2] = 2
    #: A hash of the harnesses, or of the team, that were tested.
    training: str
    #: A hash of all else that decides the result. None where that is not known, as in format 1.
    setup: str | None = None
    cases: tuple[str, ...]
    #: How many of the cases had been tested before in a set-up that is not known, and how many in another.
    repeated: int = 0
    retrained: int = 0
    #: How many different tests have been taken on mostly these cases, this one included.
    looks: int = Field(default=1, exclude_if=lambda count: count == 1)

    def differs_from(self, other: "SealedTestUse") -> bool:
        return self.training != other.training or len({self.setup, other.setup} - {None}) > 1


def training_of(routing: Routing) -> str:
    """Hash the harnesses that training offers to the router."""
    return digest(sorted(candidate.harness.id for candidate in routing.candidates))[:16]


def setup_of(
    project: Project,
    plans: Sequence[Plan] = (),
    played: Mapping[str, str | None] | None = None,
    own_agent: str | None = None,
) -> str:
    """Hash the test's set-up. `played` gives the hash of each planned task's harness with its skill."""
    tasks = [task.model_dump(exclude={"public_task", "preparation_worlds"}) for plan in plans for task in plan.tasks]
    agents: dict[str, list[object]] = {
        task.id: [project.agent_for(task).as_json(), task.action_budget] for task in project.tasks
    }
    # These count only where they are set, so that the hashes of earlier tests still hold.
    for task in project.tasks:
        agents[task.id] += [task.graded_range, task.trials] if task.graded_range or task.trials > 1 else []
    models = [] if project.missing_actor else [project.model_for(role).identity() for role in ("actor", "environment")]
    # A test that is made longer, or given a wider margin, until it passes is a second look too.
    optional = filter(None, [own_agent, project.training.allowed_loss])
    return digest([tasks, played, agents, models, project.evaluation.instances, *optional])[:16]


class TeamOutcome(Record):
    """The result of one episode of a team or a member, priced as if nothing had been cached."""

    task: str
    case: str
    #: None is a technical failure.
    won: bool | None
    #: None if a price or a count is unknown.
    usd: float | None
    calls: int
    turns: tuple[tuple[str, TeamRole], ...]
    #: A conductor wrote a malformed workflow.
    malformed: bool = False


class Profile(StageOutput):
    """How each member of a pool did alone on the training cases."""

    #: By member, the strongest first. Each has the same cases, in the same order.
    outcomes: dict[str, tuple[TeamOutcome, ...]]
    #: The first observation of each case.
    openings: dict[str, str]
    #: Only earlier releases fill this in.
    replies: dict[str, Reply] = Field(default_factory=dict)

    def files(self) -> dict[str, bytes]:
        return {"profile.json": self.model_dump_json(indent=1, exclude={"replies"}).encode() + b"\n"}


def oracle(outcomes: Mapping[str, Sequence[TeamOutcome]]) -> list[TeamOutcome]:
    """For each case, the cheapest member that won it, or else the cheapest."""
    return [min(row, key=lambda each: (not each.won, each.usd or 0)) for row in zip(*outcomes.values(), strict=True)]


def success(outcomes: Sequence[TeamOutcome]) -> float:
    """Return the share of wins, with every task weighted equally."""
    tasks = dict.fromkeys(each.task for each in outcomes)
    return fmean(fmean(bool(each.won) for each in outcomes if each.task == task) for task in tasks)


def mean_usd(outcomes: Sequence[TeamOutcome]) -> float | None:
    return mean_if_known([each.usd for each in outcomes])


def mean_if_known(values: Sequence[float | None]) -> float | None:
    """The mean, or None if any value is unknown."""
    known = [value for value in values if value is not None]
    return fmean(known) if known and len(known) == len(values) else None


class TeamResults(StageOutput):
    """A trained team, and its sealed test against each of its members."""

    team: SavedTeam
    weights: bytes | None
    #: Both have the same cases, in the same order. The first leader is the team's.
    members: dict[str, tuple[TeamOutcome, ...]]
    leaders: dict[str, tuple[TeamOutcome, ...]]
    left_out: int
    #: The task of each case that was left out.
    left_out_of: tuple[str, ...] = Field(default=(), exclude_if=lambda tasks: not tasks)
    #: Where GRPO trained the team's conductor: the prompted one, and the mean reward of each step.
    prompted: SavedTeam | None = None
    rewards: tuple[float, ...] = ()
    #: The call sites of the user's own agent.
    sites: tuple[Site, ...] = Field(default=(), exclude_if=lambda sites: not sites)
    #: How many different tests these cases have served. Every claim is corrected for that number.
    looks: int = Field(default=1, exclude_if=lambda count: count == 1)

    def as_results(self, harness: Candidate) -> Results:
        """The team's test as that of a harness, whose base arm is the best member."""
        best, pairs = max(self.members.values(), key=success), defaultdict[str, list[Pair]](list)
        for base, own in zip(best, next(iter(self.leaders.values())), strict=True):
            pairs[base.task].append(Pair(case=base.case, base=bool(base.won), trained=bool(own.won)))
        named = {"cohort": "train", "harness": harness.name, "harness_id": harness.harness.id, "spoke": {}}
        tasks = [
            named | {"task": task, "pairs": own, "left_out": self.left_out_of.count(task)}
            for task, own in pairs.items()
        ]
        return Results.model_validate({"tasks": tasks, "looks": self.looks})

    def files(self) -> dict[str, bytes]:
        tested = self.model_dump_json(include={"version", "members", "leaders", "left_out", "rewards"})
        files = {f"team/{TEAM_FILE}": readable(self.team), "test-results.json": tested.encode() + b"\n"}
        files |= {f"team/{WEIGHTS_FILE}": self.weights} if self.weights else {}
        return files | ({f"prompted/{TEAM_FILE}": readable(self.prompted)} if self.prompted else {})


def solo_arm(member: str) -> str:
    return f"{member} alone"
