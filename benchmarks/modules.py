"""What the sandbox adds to a warm module call.

    python benchmarks/modules.py RUN

Each module that the run kept, and each starter, is called on a practice observation: through the runner and the
sandbox, and as a plain function in this process. The two take turns, and the medians are printed.
"""

import asyncio
import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

from trinity import Observation
from trinity.harness.module import Harness, Module
from trinity.harness.runner import running
from trinity.harness.starters import starters
from trinity.sandbox.cells import LocalSandbox

CALLS, WARM_UP = 2000, 20


async def measure(module: Module, steps: list[dict[str, Any]], sandbox: LocalSandbox) -> tuple[float, float]:
    """This runs the module's code unsandboxed too, so give it only a run that you trust."""
    namespace: dict[str, Any] = {}
    exec(module.source, namespace)
    plain, boxed, carry = [], [], None
    async with running(Harness(modules=(module,)), sandbox) as runner:
        for call in range(CALLS + WARM_UP):
            step = steps[call % len(steps)]
            inputs = step | {"history": [], "last_action": None, "parameters": module.parameters}
            observation = Observation(text=step["observation"]["text"])
            start = time.perf_counter()
            _, kept = namespace["run"](inputs, carry)
            middle = time.perf_counter()
            await runner.begin_step(observation, step["action_schema"])
            plain.append(middle - start)
            boxed.append(time.perf_counter() - middle)
            carry = kept if module.kind == "memory" else None
    return 1000 * statistics.median(plain[WARM_UP:]), 1000 * statistics.median(boxed[WARM_UP:])


async def main(run: Path) -> None:
    steps = [episode["steps"][0] for episode in json.loads((run / "explore/runs.json").read_text())["episodes"]]
    harnesses = json.loads((run / "train/training-complete.json").read_text())["harnesses"].values()
    kept = [module for harness in harnesses for module in Harness.model_validate(harness).modules]
    modules = {module.behaviour: module for module in [*kept, *(starter.module for starter in starters())]}
    sandbox = LocalSandbox(10)
    print("| module | characters | in process, ms | sandboxed, ms | added, ms |\n" + "|---" * 5 + "|")
    for module in (each for each in modules.values() if each.hook == "advise" and "images" not in each.inputs):
        plain, boxed = await measure(module, steps, sandbox)
        print(f"| {module.id} | {len(module.source)} | {plain:.3f} | {boxed:.3f} | {boxed - plain:.3f} |", flush=True)
    await sandbox.close()


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
