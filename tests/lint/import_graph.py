"""The rules that imports between the modules of one crate or package must keep."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

# A module's path from the root of its crate or package.
Module = tuple[str, ...]


@dataclass(frozen=True)
class Import:
    source: Module
    target: Module
    file: Path


def sibling_edges(imports: list[Import]) -> dict[tuple[Module, Module], Import]:
    """Lifts each import to the two sibling modules that contain its ends.

    An import between a module and its own ancestor stays inside that ancestor,
    and so makes no edge.
    """
    edges: dict[tuple[Module, Module], Import] = {}
    for each in imports:
        for depth, (a, b) in enumerate(zip(each.source, each.target, strict=False), 1):
            if a != b:
                edges.setdefault((each.source[:depth], each.target[:depth]), each)
                break
    return edges


def cycles(imports: list[Import]) -> Iterator[str]:
    """Describes cycles, shortest first, with one import for each of their edges."""
    edges = sibling_edges(imports)
    while cycle := shortest_cycle(set(edges)):
        lines = [f"import cycle: {' -> '.join(map(show, cycle))}"]
        lines += [describe(edges.pop(edge)) for edge in pairwise(cycle)]
        yield "\n".join(lines)


def shortest_cycle(edges: set[tuple[Module, Module]]) -> list[Module] | None:
    """Searches breadth first, from every module at once."""
    paths = deque(list(edge) for edge in sorted(edges))
    reached = set(edges)
    while paths:
        path = paths.popleft()
        if path[0] == path[-1]:
            return path
        for source, target in sorted(edges):
            if source == path[-1] and (path[0], target) not in reached:
                reached.add((path[0], target))
                paths.append([*path, target])
    return None


def imports_between_services(imports: list[Import]) -> Iterator[str]:
    """Each module in `services` is one, except for the framework that they share."""
    for (source, target), each in sibling_edges(imports).items():
        if target[:-1] == ("services",) and target[-1] != "framework":
            yield f"{show(source)} imports the service {target[-1]}\n{describe(each)}"


def describe(each: Import) -> str:
    return f"    {each.file} imports {show(each.target)}"


def show(module: Module) -> str:
    return "::".join(module)
