"""Progress for benchmarks that run several projects in one terminal."""

from trinity.core.progress import Progress


class Printed(Progress):
    def __init__(self, name: str):
        self._name = name

    def say(self, text: str) -> None:
        print(f"{self._name}: {text}", flush=True)

    warn = say
