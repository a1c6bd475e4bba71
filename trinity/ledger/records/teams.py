"""What the stages that profile and train teams store."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from pydantic import Field

from trinity.config.saved_team import TEAM_FILE, WEIGHTS_FILE, SavedTeam
from trinity.core.data import Record, readable
from trinity.core.model import Reply
from trinity.harness.teams.crew import TeamRole
from trinity.ledger.records.episodes import Output


class Outcome(Record):
    """The result of one episode, priced as if nothing had been cached."""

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


class Profile(Output):
    #: By member, the strongest first. Each has the same cases, in the same order.
    outcomes: dict[str, tuple[Outcome, ...]]
    #: The first observation of each case.
    openings: dict[str, str]
    #: By the hash of the request, so that training does not pay for them again.
    replies: dict[str, Reply]

    def files(self) -> dict[str, bytes]:
        return {"profile.json": self.model_dump_json(indent=1, exclude={"replies"}).encode() + b"\n"}


def oracle(outcomes: Mapping[str, Sequence[Outcome]]) -> list[Outcome]:
    """For each case, the cheapest member that won it, or else the cheapest."""
    return [min(row, key=lambda each: (not each.won, each.usd or 0)) for row in zip(*outcomes.values(), strict=True)]


def success(outcomes: Sequence[Outcome]) -> float:
    """Return the share of wins, with every task weighted equally."""
    tasks = dict.fromkeys(each.task for each in outcomes)
    return fmean(fmean(bool(each.won) for each in outcomes if each.task == task) for task in tasks)


def mean_usd(outcomes: Sequence[Outcome]) -> float | None:
    known = [each.usd for each in outcomes if each.usd is not None]
    return fmean(known) if len(known) == len(outcomes) else None


PROMPTED = "prompted conductor"


class TeamResults(Output):
    team: SavedTeam
    weights: bytes | None
    #: Both have the same cases, in the same order. The first leader is the team's.
    members: dict[str, tuple[Outcome, ...]]
    leaders: dict[str, tuple[Outcome, ...]]
    left_out: int
    #: The task of each case that was left out.
    left_out_of: tuple[str, ...] = Field(default=(), exclude_if=lambda tasks: not tasks)
    #: Where GRPO trained the team's conductor: the prompted one, and the mean reward of each step.
    prompted: SavedTeam | None = None
    rewards: tuple[float, ...] = ()
    #: How many different tests these cases have served. Every claim is corrected for that number.
    looks: int = Field(default=1, exclude_if=lambda count: count == 1)

    def files(self) -> dict[str, bytes]:
        tested = self.model_dump_json(include={"version", "members", "leaders", "left_out", "rewards"})
        files = {f"team/{TEAM_FILE}": readable(self.team), "test-results.json": tested.encode() + b"\n"}
        files |= {f"team/{WEIGHTS_FILE}": self.weights} if self.weights else {}
        return files | ({f"prompted/{TEAM_FILE}": readable(self.prompted)} if self.prompted else {})


def solo_arm(member: str) -> str:
    return f"{member} alone"
