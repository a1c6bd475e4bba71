"""The capability tree: each task's ordered capabilities are a path, and the paths form a trie."""

from collections.abc import Mapping, Set

from trinity.core.data import Record

ROOT = "root"


class Node(Record):
    #: The path from the root to this node, joined by ">".
    id: str
    parent: str | None
    #: The tasks that the node trains on: all whose path leads through it, and for the root only those that end there.
    tasks: tuple[str, ...]
    #: The tasks whose path ends here. A node that has any is a routing candidate.
    ending: tuple[str, ...]

    @property
    def capability(self) -> str | None:
        return None if self.parent is None else self.id.rpartition(">")[2]


def build_tree(needs: Mapping[str, Set[str]], domains: Mapping[str, str]) -> tuple[Node, ...]:
    """Build the tree from each task's capabilities and domain, and return its nodes with parents first."""

    def rank(capability: str) -> tuple[int, int, str]:
        tasks = [task for task in needs if capability in needs[task]]
        return -len({domains[task] for task in tasks}), -len(tasks), capability

    paths = {task: (ROOT, *sorted(needs[task], key=rank)) for task in sorted(needs)}
    prefixes = {path[:length] for path in paths.values() for length in range(1, len(path) + 1)}
    nodes = []
    for prefix in sorted(prefixes):
        through = tuple(task for task, path in paths.items() if path[: len(prefix)] == prefix)
        ending = tuple(task for task in through if paths[task] == prefix)
        parent = ">".join(prefix[:-1]) or None
        nodes.append(Node(id=">".join(prefix), parent=parent, tasks=through if parent else ending, ending=ending))
    return tuple(nodes)
