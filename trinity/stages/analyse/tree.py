"""The capability tree: each task's ordered capabilities are a path, and the paths form a trie."""

from collections.abc import Mapping, Set

from trinity.ledger.records.analysis import Node

ROOT = "root"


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
