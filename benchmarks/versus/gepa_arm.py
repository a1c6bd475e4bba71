"""GEPA from PyPI in its prompt mode, with its defaults, evolving the one system prompt that all tasks share."""

import asyncio

import gepa
from gepa.core.adapter import EvaluationBatch

from benchmarks.versus.bench import Point
from trinity.core.concurrency import together
from trinity.core.data import legible
from trinity.core.messages import Message
from trinity.core.model import Request

SEED_PROMPT = "Solve the task."
#: Its guide asks for a validation set that is small, but covers the tasks.
VALIDATION_CASES = 3


class Adapter:
    """It gives GEPA what Trinity's author gets: whole trajectories, with the driver's feedback."""

    propose_new_texts = None

    def __init__(self, bench):
        self.bench, self._loop = bench, asyncio.get_running_loop()
        self.actor_calls = self.author_tokens = 0
        #: For each prompt, what had been spent when GEPA decided to validate it. So its validation comes free.
        self.found = {}

    def evaluate(self, batch, candidate, capture_traces=False):
        self.found.setdefault(candidate["system"], (self.actor_calls, self.author_tokens))
        played = self._wait(together(self.bench.play(task, case, system=candidate["system"]) for task, case in batch))
        self.actor_calls += sum(each["calls"] for each in played)
        scores = [float(each["outcome"] == "won") for each in played]
        return EvaluationBatch(outputs=scores, scores=scores, trajectories=played if capture_traces else None)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        return {"system": [*map(_record, eval_batch.trajectories)]}

    def reflect(self, prompt):
        most = self.bench.host.project.authoring.max_tokens
        address = f"gepa/reflection={len(self.found)}/calls={self.actor_calls}"
        request = Request(system="", messages=(Message.user(prompt),), max_tokens=most, address=address)
        reply = self._wait(self.bench.author_of("GEPA").complete(request))
        self.author_tokens += reply.usage.input_tokens + reply.usage.output_tokens
        return reply.text

    def _wait(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _record(episode):
    steps = episode["steps"]
    feedback = [step.feedback for step in steps if step.feedback]
    return {
        "Inputs": "\n".join(step.observation.text for step in steps),
        "Generated Outputs": ", ".join(legible(step.decision.action) for step in steps),
        "Feedback": " ".join([f"The agent {episode['outcome']}: {episode['reason']}.", *feedback]),
    }


class _Quiet:
    def log(self, message):
        pass


async def gepa_points(bench, budgets, *, sealed):
    adapter, project, pools = Adapter(bench), bench.host.project, bench.handoff.pools
    tasks = project.cohort("train")
    result = await asyncio.to_thread(
        gepa.optimize,
        seed_candidate={"system": SEED_PROMPT},
        trainset=[(task, case) for task in tasks for case in pools[task.id].practice],
        valset=[(task, case) for task in tasks for case in pools[task.id].gate[:VALIDATION_CASES]],
        adapter=adapter,
        reflection_lm=adapter.reflect,
        stop_callbacks=lambda state: adapter.actor_calls >= budgets[-1],
        cache_evaluation=True,
        logger=_Quiet(),
        seed=project.seed,
    )
    scored = [
        (each["system"], score) for each, score in zip(result.candidates, result.val_aggregate_scores, strict=True)
    ]
    points = []
    for budget in budgets:
        best, _ = max((each for each in scored if adapter.found[each[0]][0] <= budget), key=lambda each: each[1])
        final = budget == budgets[-1]
        tokens = (
            adapter.author_tokens if final else max(used for calls, used in adapter.found.values() if calls <= budget)
        )
        won = await bench.test(system=best) if sealed else None
        points.append(Point("GEPA", budget, adapter.actor_calls if final else budget, tokens, won, best))
    return points
