"""Finds which modules of a Python package import which others.

Imports inside functions and under `TYPE_CHECKING` count too.
"""

import ast
from collections.abc import Iterator
from pathlib import Path

from import_graph import Import, Module


def imports_of_package(package: Path) -> list[Import]:
    files = {module_of(file, package): file for file in sorted(package.rglob("*.py"))}
    bound = {module: dict(bindings(file, package)) for module, file in files.items()}

    def defining_module(path: Module) -> Module:
        """Follows re-exports."""
        if path in files:
            return path
        module, name = path[:-1], path[-1]
        source = bound.get(module, {}).get(name)
        return module if source is None or source == path else defining_module(source)

    return [
        Import(module, defining_module(path), file)
        for module, file in files.items()
        for _, path in bindings(file, package)
    ]


def module_of(file: Path, package: Path) -> Module:
    parts = file.relative_to(package).with_suffix("").parts
    return parts[:-1] if parts[-1] == "__init__" else parts


def bindings(file: Path, package: Path) -> Iterator[tuple[str, Module]]:
    """Yields each name that the file imports from the package, with its path there."""
    folder = (package.name, *file.parent.relative_to(package).parts)
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom):
            base = folder[: len(folder) + 1 - node.level] if node.level else ()
            base += tuple(node.module.split(".")) if node.module else ()
        elif isinstance(node, ast.Import):
            base = ()
        else:
            continue
        for alias in node.names:
            path = (*base, *alias.name.split("."))
            if path[0] == package.name:
                yield alias.asname or alias.name, path[1:]
