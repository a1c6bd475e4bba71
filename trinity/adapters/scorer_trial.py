"""Trying a scorer on made-up replies, with no model and no agent. This runs in the driver's worker."""

import contextlib
import dis
import socket
from collections.abc import Callable, Iterator
from typing import Any, Literal
from unittest import mock

from trinity.core.data import JsonObject, Record, legible
from trinity.core.text import clip, column_name, explain

ReplyKind = Literal["right", "made up", "empty", "another's"]
MADE_UP = "Zqx vbnk."
_ANSWER_FIELDS = ("answer", "expected", "expected output", "expected answer", "reference", "target", "label")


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
    #: False for a user's scorer, which may read the answer as a hint, or as something to avoid.
    answer_must_win: bool = False
    #: False for a scorer that may only look for side effects, or for the absence of something.
    wrong_must_lose: bool = False


def wrong_like(value: Any) -> Any:
    """A value of the same shape in which every part is different, so that a scorer that expects the shape takes it."""
    match value:
        case bool():
            return not value
        case int() | float():
            return int(abs(value)) * 7 + 987_654
        case dict() if value:
            return {name: wrong_like(each) for name, each in value.items()}
        case list():
            return [*map(wrong_like, value)] or [MADE_UP]
        case str() if value.replace(".", "", 1).removeprefix("-").isdecimal():
            return f"987654{value.removeprefix('-')}"
    return MADE_UP


def is_constant(scorer: Callable[..., Any]) -> bool:
    """Whether a function reads nothing at all, as a placeholder that is only `return True` does."""
    loads = [each.opname for each in dis.get_instructions(scorer)] if hasattr(scorer, "__code__") else ["LOAD"]
    return all(name in ("LOAD_CONST", "LOAD_SMALL_INT") for name in loads if "LOAD" in name)


def try_agent_scorer(
    scorer: Callable[..., Any], grade: Callable[[JsonObject, Any], float], case: JsonObject, other: JsonObject
) -> ScorerTrial:
    """`grade(case, output)` calls `scorer` as a run does. `other` is another case, whose answer is tried too."""
    field = next((key for name in _ANSWER_FIELDS for key in case if column_name(key) == name), None)
    outputs: list[tuple[ReplyKind, Any]] = [("made up", MADE_UP), ("empty", ""), ("empty", {})]
    if field is not None:
        outputs += [("right", case[field]), ("made up", wrong_like(case[field]))]
        outputs += [("another's", other[field])] if other.get(field, case[field]) != case[field] else []
    else:  # A scorer that looks for a leak of the case's secrets is failed by the case itself.
        outputs += [("made up", legible(case))]
    replies, obstacle = [], None
    with _offline() as connect:
        for kind, output in outputs:
            try:
                replies.append(TriedReply.of(kind, output, grade(case, output) >= 1))
            except Exception as error:
                obstacle = obstacle or f"for the output {clip(legible(output), 40)} it raised {explain(error)}"
            if connect.called:
                return ScorerTrial(obstacle="it uses the network")
        needs_answer = field is not None and _needs(field, grade, case)
    return ScorerTrial(replies=tuple(replies), obstacle=obstacle, wrong_must_lose=needs_answer or is_constant(scorer))


def _needs(field: str, grade: Callable[[JsonObject, Any], float], case: JsonObject) -> bool:
    try:
        grade({name: value for name, value in case.items() if name != field}, MADE_UP)
    except Exception as error:
        return isinstance(error, KeyError)
    return False


@contextlib.contextmanager
def _offline() -> Iterator[mock.Mock]:
    """A scorer may ask a model of its own, and a check is free. Gives the mock that stands in for every connection."""
    refuse = mock.Mock(side_effect=OSError("a scorer may make no connection while it is being checked"))
    with (
        mock.patch.multiple(socket.socket, connect=refuse, connect_ex=refuse),
        mock.patch.object(socket, "getaddrinfo", refuse),
    ):
        yield refuse
