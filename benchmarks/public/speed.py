"""What the bare actor costs for each episode, measured on training cases."""

import time
from statistics import fmean
from types import SimpleNamespace

from benchmarks.public.bench import Bench
from trinity.harness.module import Harness

#: More than a schema forces, so that the prompt is really read.
_WARM_UP_TOKENS = 6


async def measure(bench: Bench, actor, cases: int) -> str:
    """It goes past the memo. The time is the process's CPU time, which other work on the machine changes little."""
    bare, rows = bench.harnessed(Harness()), bench.task.training
    # One case, cut short, loads the model and caches what all cases share.
    brief = SimpleNamespace(
        complete=lambda request: actor.complete(request.model_copy(update={"max_tokens": _WARM_UP_TOKENS}))
    )
    await bench.play(bare, rows[-1:], brief)
    start = time.process_time()
    played = await bench.play(bare, rows[:cases], actor)
    seconds = (time.process_time() - start) / len(played)
    tokens, calls = fmean(each.tokens for each in played), fmean(len(each.calls) for each in played)
    return (
        f"{bench.task.name}: {seconds:.2f} CPU seconds, {tokens:.0f} tokens and {calls:.2f} calls an episode; "
        f"won {sum(each.mistake is None for each in played)} of {len(played)} training cases"
    )
