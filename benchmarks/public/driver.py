"""A public task as Trinity sees it: one question, one answer."""

from benchmarks.public.bench import Bench
from benchmarks.public.tasks import PublicTask, Row
from trinity.core.driver import Driver, Observation, Receipt, Session


def task_table(bench: Bench) -> dict:
    name = bench.task.name
    return {"id": name, "driver": f"public_{name}", "description": bench.brief, "split": "split", "action_budget": 1}


class PublicDriver(Driver):
    shares_process = True

    def __init__(self, task: PublicTask):
        super().__init__()
        self._task, self._rows = task, {row.id: row for rows in task.pools.values() for row in rows}

    def fingerprint(self):
        return self._task.fingerprint

    def load_benchmark(self, world):
        return [{"row": row.id, "split": pool} for pool, rows in self._task.pools.items() for row in rows]

    def initial_state(self, world, instance):
        return instance["row"]

    def reference_answer(self, world, instance):
        return self._rows[instance["row"]].answer

    def reset(self, world, instance=None):
        row = self._rows[instance["row"]] if instance else self._task.training[0]
        return Session(observation=Observation(text=row.text), action_schema=self._task.schema, state=row)

    def step(self, session, action):
        row: Row = session.state
        mistake = self._task.mistake(row.truth, action)
        observation = Observation(text="Wrong." if mistake else "Correct.")
        return Receipt(observation=observation, done=True, success=not mistake, feedback=mistake)
