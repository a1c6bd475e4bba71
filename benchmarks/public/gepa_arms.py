"""GEPA from PyPI, through `optimize_anything` with a training and a validation set: on the prompt, or on agent code.

It keeps no state of its own here. A resume walks its seeded search again, over stored episodes and mailbox replies.
"""

import asyncio
import threading
from concurrent.futures import Future

from gepa.optimize_anything import EngineConfig, GEPAConfig, ReflectionConfig, optimize_anything

from benchmarks.public.agent_code import bank_of, code_background, coded, seed_code
from benchmarks.public.bench import Bench, Played, Point
from benchmarks.public.models import tokens_of
from benchmarks.public.one_shot import AUTHOR_TOKENS
from benchmarks.public.plan import FULL, GEPA_CODE, GEPA_PROMPT
from benchmarks.public.tasks import Row
from trinity.core.data import legible
from trinity.core.driver import FREE_TEXT
from trinity.core.messages import Message
from trinity.core.model import Request
from trinity.core.prompts import render
from trinity.harness.module import Harness

_OBJECTIVE = "Win as many unseen cases of the task as possible."


async def prompt_points(bench: Bench) -> list[Point]:
    def solver_of(prompt):
        return bench.harnessed(Harness(system_prompt=prompt))

    background = render(__package__, "prompt", bench=bench, free=bench.task.schema == FREE_TEXT)
    return await _Search(bench, GEPA_PROMPT, solver_of).points(bench.settings.system_prompt, background)


async def code_points(bench: Bench) -> list[Point]:
    bank = bank_of(bench)
    search = _Search(bench, GEPA_CODE, lambda source: coded(bench, source, bank))
    return await search.points(seed_code(bench), code_background(bench))


class _Search:
    """Two rules favour GEPA. A case that a candidate has played is free, and a begun validation counts in full."""

    def __init__(self, bench: Bench, arm: str, solver_of):
        self._bench, self._arm, self._solver_of, self._loop = bench, arm, solver_of, asyncio.get_running_loop()
        self._author, self._paid = bench.mailbox(arm), set()
        self._spent = {"actor_tokens": 0, "episodes": 0, "author_tokens": 0, "author_requests": 0}

    async def points(self, seed: str, background: str) -> list[Point]:
        result = await _on_a_thread(lambda: self._optimize(seed, background))
        self._bench.close_mailbox(self._arm)
        [best], kept = result.candidates[result.best_idx].values(), len(result.candidates) - 1
        advised = self._bench.plan.search.advised_passes * len(self._bench.task.validation)
        note = f"{result.total_metric_calls} metric calls of {advised} advised; candidates kept: {kept}"
        fields = self._spent | {"share": FULL, "learnt": best, "note": note}
        return [await self._bench.test(self._arm, self._solver_of(best), **fields)]

    def _optimize(self, seed: str, background: str):
        plan, task = self._bench.plan, self._bench.task
        config = GEPAConfig(
            engine=EngineConfig(seed=plan.seed, max_metric_calls=self._bench.most_episodes),
            # A proposal must beat its parent on the minibatch, so after a perfect one it would be wasted.
            reflection=ReflectionConfig(
                reflection_lm=lambda prompt: self._wait(self._reflect(prompt)),
                reflection_minibatch_size=plan.search.gepa_minibatch,
                skip_perfect_score=True,
                perfect_score=1.0,
            ),
            stop_callbacks=lambda _: self._is_spent(),
        )
        config.tracking.logger = self
        return optimize_anything(
            seed,
            batch_evaluator=lambda pairs: self._wait(self._evaluate(pairs)),
            dataset=task.training,
            valset=task.validation,
            objective=_OBJECTIVE,
            background=background,
            config=config,
        )

    def log(self, message: str) -> None:
        if "valset score" in message.lower() and "scores" not in message:
            print(f"{self._bench.task.name}, {self._arm}: {message[:160]}", flush=True)

    def _is_spent(self) -> bool:
        return (
            self._spent["actor_tokens"] >= self._bench.settings.actor_tokens
            or self._spent["author_requests"] >= self._bench.plan.search.most_proposals
        )

    async def _evaluate(self, pairs: list[tuple[str, Row]]) -> list[tuple[float, dict]]:
        played = {}
        for candidate in dict.fromkeys(candidate for candidate, _ in pairs):
            rows = [row for own, row in pairs if own == candidate]
            episodes = await self._bench.play(self._solver_of(candidate), rows)
            played |= {(candidate, row.id): each for row, each in zip(rows, episodes, strict=True)}
        new = played.keys() - self._paid
        self._paid |= new
        self._spent["actor_tokens"] += sum(played[key].tokens for key in new)
        self._spent["episodes"] += len(new)
        return [self._judged(row, played[candidate, row.id]) for candidate, row in pairs]

    def _judged(self, row: Row, played: Played) -> tuple[float, dict]:
        """The score, and what Trinity's author could read too: the trace and the scorer's feedback."""
        shown = {"Case": row.text}
        if self._arm == GEPA_CODE:
            shown["Calls to the model"] = [{"Last message": sent, "Reply": reply} for sent, reply in played.calls]
        elif played.answer is None:
            shown["Replies"] = [reply for _, reply in played.calls]
        shown |= {"Answer": legible(played.answer), "Feedback": played.mistake or "Correct.", "Tokens": played.tokens}
        return float(played.mistake is None), shown

    async def _reflect(self, prompt: str) -> str:
        address = f"reflect/{self._spent['author_requests'] + 1}"
        request = Request(system="", messages=(Message.user(prompt),), max_tokens=AUTHOR_TOKENS, address=address)
        reply = await self._author.complete(request)
        self._spent["author_requests"] += 1
        self._spent["author_tokens"] += tokens_of(reply)
        return reply.text

    def _wait(self, work):
        try:
            return asyncio.run_coroutine_threadsafe(work, self._loop).result()
        except Exception as error:
            raise _Abort(error) from None


class _Abort(BaseException):
    """GEPA takes an Exception in a reflection for a failed proposal, and would go on without it."""


def _on_a_thread(work):
    """Unlike an executor's thread, this one does not hold up the exit while it waits for a mailbox."""
    done = Future()
    done.set_running_or_notify_cancel()

    def run():
        try:
            done.set_result(work())
        except (_Abort, Exception) as error:
            done.set_exception(error.args[0] if isinstance(error, _Abort) else error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(done)
