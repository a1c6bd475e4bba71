"""The journal, the cap and the retries around a model, with no ledger and no server."""

import asyncio
import itertools
import json

import pytest

from trinity.config.model import ModelConfig
from trinity.config.tables import Limits
from trinity.core.errors import BadInput, LimitReached, Outage, Rejected, TechnicalFailure
from trinity.core.messages import Message
from trinity.core.model import ProviderError, Reply, Request, Usage
from trinity.core.progress import Progress
from trinity.ledger.budget import Budget
from trinity.ledger.chain import Event
from trinity.ledger.journal import Artifacts, Journal
from trinity.ledger.spending import SpendHistory
from trinity.models.pool import ModelPool, Providers
from trinity.runtime.calls import PROBE, Calls, Journaled, Unrecorded


class Numbered:
    """Gives each request the next number, so that a reply shows which call paid for it."""

    def __init__(self, *errors, first=1):
        self.errors, self.numbers, self.requests, self.flying, self.most = [*errors], itertools.count(first), [], 0, 0

    async def complete(self, request):
        self.requests.append(request)
        self.flying += 1
        await asyncio.sleep(0.001)
        self.most, self.flying = max(self.most, self.flying), self.flying - 1
        if self.errors and (error := self.errors.pop(0)):
            raise error
        reply = Reply.of(str(next(self.numbers)))
        return reply.model_copy(update={"usage": Usage(input_tokens=1000, output_tokens=1)})


class Stage:
    """`before` is the same stage before a stop, and `earlier` holds it in earlier versions of the run."""

    def __init__(self, provider, *, before=None, earlier=(), name="m", retries=0, **limits):
        self.events = [*before.events] if before else []
        self.journal, self.provider = Journal(self.events, Artifacts(), self), provider
        for stage in earlier:
            self.journal.replies.read(stage.of_replies(), is_earlier=True)
        self.journal.replies.read(self.of_replies(), is_earlier=False)
        budget = Budget(Limits(max_usd="unlimited", **limits), SpendHistory(), Progress(), priced=True)
        price = {"input": 1000, "output": 0}
        config = ModelConfig(provider="openai", model=name, base_url="http://x/v1", retries=retries, usd_per_mtok=price)
        self.calls = Calls(self.journal, budget, Progress(), 8)
        self.model = Journaled(Providers(opened={"m": provider}).named("m", config), self.calls)

    def append_text(self, kind, text):
        self.events.append(Event(len(self.events) + 1, kind, text, "", ""))

    async def commit(self):
        pass

    def commit_soon(self):
        pass

    def of_replies(self):
        return [event for event in self.events if event.kind in ("call", "reply", "halt")]

    def payloads(self, kind):
        return [json.loads(event.payload) for event in self.events if event.kind == kind]

    def ask(self, *requests):
        """Sends them side by side."""

        async def go():
            return [reply.text for reply in await asyncio.gather(*map(self.model.complete, requests))]

        return asyncio.run(go())


def call(harness="bare", *, text="Q", case="c", trial=1, ask=1, scope="train"):
    episode = f"{scope}{f'/trial={trial}' * (trial > 1)}/task=t/case={case}/harness={harness}"
    return Request(system="", messages=(Message.user(text),), max_tokens=9).at(f"{episode}/step=1/ask={ask}")


@pytest.fixture(autouse=True)
def no_waits(monkeypatch):
    monkeypatch.setattr("trinity.models.pool._FIRST_WAIT", 0)


def test_two_harnesses_that_ask_the_same_at_once_pay_once():
    stage = Stage(Numbered())
    assert stage.ask(call("a"), call("b", ask=2), call("c", scope="train/node=n")) == ["1"] * 3
    assert len(stage.provider.requests) == 1
    assert [each.get("shared") for each in stage.payloads("call")] == [None, True, True]
    assert [each["usd"] for each in stage.payloads("reply")] == [1.0] * 3


@pytest.mark.parametrize("other", [{"text": "R"}, {"case": "d"}, {"trial": 2}])
def test_another_request_case_or_trial_is_paid_for(other):
    assert sorted(Stage(Numbered()).ask(call("a"), call("b", **other))) == ["1", "2"]


def test_a_harness_that_asks_again_gets_new_replies_side_by_side_and_another_shares_each_once():
    stage = Stage(Numbered())
    assert sorted(stage.ask(*(call("vote", ask=n) for n in (1, 2, 3)))) == ["1", "2", "3"]
    assert stage.provider.most == 3
    assert sorted(stage.ask(*(call("more", ask=n) for n in (1, 2, 3, 4)))) == ["1", "2", "3", "4"]


def test_a_harness_that_plays_a_case_again_elsewhere_gets_an_independent_reply():
    stage = Stage(Numbered())
    assert stage.ask(call(scope="train/gate=1")) + stage.ask(call(scope="train/gate=2")) == ["1", "2"]


def test_a_resume_gives_each_call_its_own_reply_in_any_order_and_records_nothing():
    requests = [call("a"), call("a", ask=2), call("b"), call("b", ask=2)]
    first = Stage(Numbered())
    replies, again = first.ask(*requests), Stage(Numbered(first=9), before=first)
    assert again.ask(*reversed(requests)) == replies[::-1]
    assert again.provider.requests == [] and again.events == first.events


def test_a_resume_pays_for_a_request_that_has_changed():
    first = Stage(Numbered())
    first.ask(call())
    assert Stage(Numbered(first=9), before=first).ask(call(text="R")) == ["9"]


def test_an_earlier_version_serves_the_same_request_at_any_address_and_takes_nothing_from_the_cap():
    old = Stage(Numbered())
    old.ask(call("a", scope="train/iteration=1"))
    new = Stage(Numbered(first=9), earlier=[old], max_calls=1)
    assert new.ask(call("b")) + new.ask(call("c")) + new.ask(call("b", ask=2)) == ["1", "1", "9"]
    marks = [(each.get("reused"), each.get("shared")) for each in new.payloads("call")]
    assert marks == [(True, None), (True, True), (None, None)]


def test_a_reply_that_stands_in_several_versions_is_still_one_draw():
    versions = [Stage(Numbered())]
    versions[0].ask(call(scope="train/v=0"))
    versions.append(Stage(Numbered(first=5), earlier=versions))
    assert versions[1].ask(call(scope="train/v=1")) == ["1"]
    assert sorted(Stage(Numbered(first=9), earlier=versions).ask(call(), call(ask=2))) == ["1", "9"]


def test_another_model_gets_none_of_the_earlier_replies():
    old = Stage(Numbered())
    old.ask(call())
    assert Stage(Numbered(first=9), earlier=[old], name="other").ask(call()) == ["9"]


def test_a_reply_that_a_halt_blamed_is_forgotten_also_where_it_was_shared():
    first = Stage(Numbered())
    first.ask(call("a"), call("b"))
    first.journal.record_soon("halt", "train", {"blamed": [["reply", call("a").address]]})
    assert Stage(Numbered(first=9), before=first).ask(call("b")) == ["9"]


def test_closed_calls_still_share_but_retraced_ones_get_only_their_own():
    stage = Stage(Numbered())
    stage.ask(call("a"))
    with stage.calls.closed():
        assert stage.ask(call("a")) == ["1"]
        with pytest.raises(Unrecorded):
            stage.ask(call("b"))
    stage.calls.close()
    assert stage.ask(call("b")) == ["1"]
    with pytest.raises(Unrecorded):
        stage.ask(call("b", text="R"))


def test_when_the_call_that_it_waits_for_fails_a_harness_pays_for_its_own():
    stage = Stage(Numbered(ProviderError("rejected", "too long")))

    async def both():
        return await asyncio.gather(*map(stage.model.complete, [call("a"), call("b")]), return_exceptions=True)

    failed, reply = asyncio.run(both())
    assert isinstance(failed, Rejected) and reply.text == "2"


def test_a_rejection_stands_on_resume_for_that_request_only():
    first = Stage(Numbered(ProviderError("rejected", "too long")))
    with pytest.raises(Rejected, match="too long"):
        first.ask(call())
    again = Stage(Numbered(first=9), before=first)
    with pytest.raises(Rejected, match="too long"):
        again.ask(call())
    assert again.provider.requests == [] and again.ask(call(text="R")) == ["9"]


def test_each_attempt_is_recorded_and_counts_against_the_cap():
    errors = [ProviderError("transient", "busy")] * 2
    stage = Stage(Numbered(*errors), retries=2)
    assert stage.ask(call()) == ["1"] and [each["attempt"] for each in stage.payloads("call")] == [1, 2, 3]
    with pytest.raises(LimitReached):
        Stage(Numbered(*errors), retries=2, max_calls=2).ask(call())


def test_a_request_is_blamed_only_while_the_model_answers_another():
    down = ProviderError("transient", "busy")
    with pytest.raises(TechnicalFailure, match="the actor model failed: busy"):
        (stage := Stage(Numbered(down, down), retries=1)).ask(call())
    assert stage.provider.requests[-1].messages == PROBE.messages
    with pytest.raises(Outage, match=r"models\.m does not answer"):
        Stage(Numbered(down, down, down), retries=1).ask(call())


@pytest.mark.parametrize("error", [ProviderError("fatal", "no key"), ProviderError("throttled", "", retry_after=1e6)])
def test_what_waiting_cannot_fix_is_not_retried(error):
    with pytest.raises(Outage):
        (stage := Stage(Numbered(error), retries=5)).ask(call())
    assert len(stage.provider.requests) == 1


def test_a_pool_sends_a_request_to_the_model_that_it_names_or_else_to_its_roles():
    pool = ModelPool({"big": Numbered(first=10).complete, "small": Numbered().complete}, {"actor": "big"})
    named = (call().model_copy(update={"model": name}) for name in ("", "small"))
    assert [asyncio.run(pool.complete(request)).text for request in named] == ["10", "1"]
    with pytest.raises(BadInput, match=r"no model named 'tiny'.*big, small"):
        pool.complete(call().model_copy(update={"model": "tiny"}))


def test_the_message_at_the_cap_counts_the_bills_of_the_calls_in_flight():
    with pytest.raises(LimitReached, match=r"after 3 calls and \$3\.0000"):
        Stage(Numbered(), max_calls=3).ask(*(call(case=case) for case in "abcd"))
