"""The environment of the speed benchmarks: ten steps, each with its own 300 characters of text."""

import random

STEPS = 10
SCHEMA = {"type": "string", "enum": ["walk", "wait"]}


def sight(seed: int, step: int) -> str:
    return f"Room {step} of corridor {seed}. On the wall stands: {random.Random(f'{seed} {step}').randbytes(125).hex()}"
