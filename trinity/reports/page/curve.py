"""Gain against spend: how success in training rose as calls were made."""

import json
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from trinity.ledger.reader import reading
from trinity.reports.sources import Source


@dataclass(frozen=True)
class Point:
    calls: int
    #: None once a call had no known price.
    usd: float | None
    gain: float
    #: The candidate whose race ended there.
    candidate: int | None = None


def curve_of(source: Source) -> list[Point]:
    """The mean gain on the training tasks: as a search estimated it after each race, or in practice after each gate."""
    calls = 0
    usd: float | None = 0.0
    bare: dict[str, list[float]] = defaultdict(list)
    batches: dict[tuple[str, str], list[float]] = defaultdict(list)
    gains: dict[str, float] = {}
    points = [Point(0, 0.0, 0.0)]
    tasks_at = {node.id: node.tasks for node in source.analysis.nodes} if source.analysis else {}
    for folder in source.folders("explore", "analyse", "train"):
        with reading(folder) as ledger:
            for event in ledger.events("call", "reply", "episode", "candidate"):
                payload = json.loads(event.payload)
                calls += event.kind == "call"
                if event.kind == "reply":
                    usd = None if usd is None or payload["usd"] is None else usd + payload["usd"]
                if event.kind == "candidate" and event.seq > source.stages["train"].begun_at:
                    gains |= dict.fromkeys(tasks_at[payload["node"]], payload["leader_gain"])
                    points.append(Point(calls, usd, sum(gains.values()) / len(bare), payload["number"]))
                if event.kind != "episode" or payload["outcome"] == "failed":
                    continue
                task, (scope, phase, _) = payload["task"], payload["address"].partition("/phase=practice/")
                value = payload.get("grade", payload["outcome"] == "won")
                if folder.name == "explore":
                    bare[task].append(value)
                elif phase and task in bare:
                    (batch := batches[scope, task]).append(value)
                    if len(batch) == len(bare[task]):
                        gains[task] = fmean(batch) - fmean(bare[task])
                        points.append(Point(calls, usd, sum(gains.values()) / len(bare)))
    return [*points, Point(calls, usd, points[-1].gain)]
