"""GEPA from PyPI on a simulated landscape."""

import gepa
from gepa.core.adapter import EvaluationBatch


class Adapter:
    def __init__(self, landscape):
        self._landscape = landscape

    def evaluate(self, batch, candidate, capture_traces=False):
        scores = [float(self._landscape.play(int(candidate["prompt"]), case)) for case in batch]
        return EvaluationBatch(outputs=scores, scores=scores, trajectories=[*batch] if capture_traces else None)

    def make_reflective_dataset(self, candidate, eval_batch, components_to_update):
        played = zip(eval_batch.trajectories, eval_batch.scores, strict=True)
        return {"prompt": [{"case": case, "won": score} for case, score in played]}

    def propose_new_texts(self, candidate, reflective_dataset, components_to_update):
        lost = [each["case"] for each in reflective_dataset["prompt"] if not each["won"]]
        return {"prompt": str(self._landscape.propose(int(candidate["prompt"]), lost))}


class _Quiet:
    def log(self, message):
        pass


def run_gepa(landscape, seed, episodes, validation, **settings):
    """Return the candidate that GEPA delivers. It may pass its budget by one iteration, as it does for its users."""
    result = gepa.optimize(
        seed_candidate={"prompt": "0"},
        trainset=[*range(validation, landscape.cases)],
        valset=[*range(validation)],
        adapter=Adapter(landscape),
        max_metric_calls=episodes,
        logger=_Quiet(),
        seed=seed,
        **settings,
    )
    return int(result.best_candidate["prompt"])
