"""Trying a scorer on made-up replies, with no model and no agent, and judging whether it tells right from wrong."""

import contextlib
import dis
import socket
from collections.abc import Callable, Iterator
from typing import Any, Literal

from trinity.config.task import Task
from trinity.core.data import JsonObject, Record, legible
from trinity.core.errors import BadInput, TrinityError
from trinity.core.text import clip, explain, matching_key

ReplyKind = Literal["right", "reworded", "made up", "empty", "another's"]
MADE_UP = "Zqx vbnk."
_ANSWER_FIELDS = ("answer", "expected", "expected output", "expected answer", "reference", "target", "label")


class InvalidScore(TrinityError):
    """A score function returned something that is not a score."""


class TriedReply(Record):
    kind: ReplyKind
    shown: str
    won: bool

    @classmethod
    def of(cls, kind: ReplyKind, reply: object, won: bool) -> "TriedReply":
        return cls(kind=kind, shown=clip(legible(reply), 80), won=won)


class ScorerTrial(Record):
    """How a scorer judged some replies to one case."""

    replies: tuple[TriedReply, ...] = ()
    #: Why a reply could not be tried.
    obstacle: str | None = None
    #: Why its result is not a score.
    invalid_score: str | None = None
    #: False for a user's scorer, which may read the answer as a hint, or as something to avoid.
    answer_must_win: bool = False
    #: False for a scorer that may only look for side effects, or for the absence of something.
    wrong_must_lose: bool = False


def _wrong_like(value: Any) -> Any:
    """A value of the same shape in which every part is different, so that a scorer that expects the shape takes it."""
    match value:
        case bool():
            return not value
        case int() | float():
            return int(abs(value)) * 7 + 987_654
        case dict() if value:
            return {name: _wrong_like(each) for name, each in value.items()}
        case list():
            return [*map(_wrong_like, value)] or [MADE_UP]
        case str() if value.replace(".", "", 1).removeprefix("-").isdecimal():
            return f"987654{value.removeprefix('-')}"
    return MADE_UP


def rewordings(reply: str) -> list[str]:
    """The same reply in other forms. No scorer need accept them all, but one that accepts none is too brittle."""
    forms = [f"Here it is:\n{reply}", f"```\n{reply}\n```", f"{reply}.", reply.swapcase()]
    return [each for each in forms if each != reply]


def is_constant(scorer: Callable[..., Any]) -> bool:
    """Whether a function reads nothing at all, as a placeholder that is only `return True` does."""
    loads = [each.opname for each in dis.get_instructions(scorer)] if hasattr(scorer, "__code__") else ["LOAD"]
    return all(name in ("LOAD_CONST", "LOAD_SMALL_INT") for name in loads if "LOAD" in name)


def try_agent_scorer(
    scorer: Callable[..., Any], grade: Callable[[JsonObject, Any], float], case: JsonObject, other: JsonObject
) -> ScorerTrial:
    """`grade(case, output)` calls `scorer` as a run does. `other` is another case, whose answer is tried too."""
    field = next((key for name in _ANSWER_FIELDS if (key := matching_key(case, name))), None)
    outputs: list[tuple[ReplyKind, Any]] = [("made up", MADE_UP), ("empty", ""), ("empty", {})]
    if field is not None:
        outputs += [("right", case[field]), ("made up", _wrong_like(case[field]))]
        outputs += [("another's", other[field])] if other.get(field, case[field]) != case[field] else []
    else:  # A scorer that looks for a leak of the case's secrets is failed by the case itself.
        outputs += [("made up", legible(case))]
    replies, obstacle, invalid = [], None, None
    with _offline() as connect:
        for kind, output in outputs:
            try:
                replies.append(TriedReply.of(kind, output, grade(case, output) >= 1))
            except Exception as error:
                shown = f"for the output {clip(legible(output), 40)}"
                obstacle = obstacle or f"{shown} it raised {explain(error)}"
                # `return output and ...` passes an empty output through, and may be sound for any other.
                if isinstance(error, InvalidScore) and kind != "empty":
                    invalid = invalid or f"{shown}, {error}"
            if connect.called:
                return ScorerTrial(obstacle="it uses the network")
        must_lose = (field is not None and _reads_field(field, grade, case)) or is_constant(scorer)
    return ScorerTrial(replies=tuple(replies), obstacle=obstacle, invalid_score=invalid, wrong_must_lose=must_lose)


def _reads_field(field: str, grade: Callable[[JsonObject, Any], float], case: JsonObject) -> bool:
    try:
        grade({name: value for name, value in case.items() if name != field}, MADE_UP)
    except Exception as error:
        return isinstance(error, KeyError)
    return False


@contextlib.contextmanager
def _offline() -> Iterator[Any]:
    """Refuse all connections, since a scorer may call a model and a check must be free. Yields the refusing mock."""
    from unittest import mock  # It is slow to import, and only a check needs it.

    refuse = mock.Mock(side_effect=OSError("a scorer may make no connection while it is being checked"))
    with (
        mock.patch.multiple(socket.socket, connect=refuse, connect_ex=refuse),
        mock.patch.object(socket, "getaddrinfo", refuse),
    ):
        yield refuse


def judge_trials(trials: list[ScorerTrial], task: Task, *, strict: bool) -> tuple[str, list[str]]:
    """Return a summary of the trials, and warnings. Raises BadInput if they show that the scorer is broken.

    With `strict`, every row's own answer must win.
    """
    has_own_agent = task.has_own_agent
    option = (
        "options.score" if has_own_agent else "options.scorer_source" if task.is_model_written else "options.scorer"
    )
    if invalid := next((trial.invalid_score for trial in trials if trial.invalid_score), None):
        raise BadInput(f"{invalid}. Fix {option}.")
    replies, first = [reply for trial in trials for reply in trial.replies], trials[0]
    right, reworded, others = (
        [each for each in replies if each.kind == kind] for kind in ("right", "reworded", "another's")
    )
    wrong, lost = (
        [each for each in replies if each.kind not in ("right", "reworded")],
        [each for each in right if not each.won],
    )
    if lost and task.is_model_written:
        raise BadInput(f"the reference reply {lost[0].shown} loses. Fix score() or reference() in {option}.")
    if lost and (strict or first.answer_must_win):
        raise BadInput(
            f"the file's own answer {lost[0].shown} loses. Fix {option}, or take the answer out of its cell with "
            "options.answer_pattern."
        )
    if not (non_empty := [each for each in wrong if each.kind != "empty"]):
        return f"Its scorer was not tried: {first.obstacle}.", []
    if all(each.won for each in non_empty):
        if first.wrong_must_lose and not lost:
            raise BadInput(f"wrong replies such as {non_empty[0].shown} win too, so any reply might. Fix {option}.")
        return "No wrong reply was seen to lose.", [
            f"its scorer lets every wrong reply win, such as {non_empty[0].shown}. That is right only if it judges "
            "side effects, or looks for something that must be absent."
        ]
    # A scorer of side effects gives all replies to a case the same score, so such a trial shows nothing.
    informative = [trial for trial in trials if not has_own_agent or len({each.won for each in trial.replies}) > 1]
    warnings = [
        f"the wrong reply {each.shown} wins a case. Fix {option}, unless it looks for something that must be absent."
        for trial in informative
        for each in trial.replies
        if each.won and each.kind in ("made up", "empty")  # Another case's answer may be right here too.
    ][:1]
    if right and len(lost) == len(right) and not has_own_agent:
        warnings += [f"each case's own answer loses, such as {lost[0].shown}. Look at {option}, unless that is meant."]
    if not has_own_agent and 2 * sum(each.won for each in others) > max(len(others), 2):
        warnings += [f"most rows are won by another row's answer. Let {option} compare a reply with its own row's."]
    if won := [each for each in right if each.won]:
        if reworded and not any(each.won for each in reworded):
            warnings += [f"only the answer's exact text wins, and {reworded[0].shown} does not. Make {option} lenient."]
        loser = "a wrong one" if all(each.won for each in others) else "another row's"
        return f"The answer {won[0].shown} wins, and {loser} loses.", warnings
    loser = next(each.shown for each in non_empty if not each.won)
    return f"The wrong reply {loser} loses. No reply was seen to win.", warnings
