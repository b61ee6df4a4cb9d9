"""Finds which modules of a Rust crate import which others. Test code is left out."""

import re
from collections.abc import Iterator
from pathlib import Path

from import_graph import Import, Module

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\bb?r(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
INLINE_TESTS = re.compile(
    r"^#\[cfg\(test\)\]\nmod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE
)
TEST_MODULE = re.compile(r"#\[cfg\(test\)\]\n(?:pub(?:\(\w+\))? )?mod (\w+);")
USE = re.compile(r"\buse\s+([^;<]+);")
INLINE_PATH = re.compile(r"\b(?:crate|super)(?:::\w+)+")


def imports_of_crate(src: Path) -> list[Import]:
    crate = Crate(src)
    found = []
    for module, file in crate.files.items():
        code = crate.code[module]
        paths = [path for _, path in bindings(code)]
        paths += [path.split("::") for path in INLINE_PATH.findall(USE.sub("", code))]
        for path in paths:
            target = crate.defining_module(module, path)
            if target is not None:
                found.append(Import(module, target, file))
    return found


class Crate:
    def __init__(self, src: Path) -> None:
        files = {module_of(file, src): file for file in sorted(src.rglob("*.rs"))}
        for_tests = [
            (*module, child)
            for module, file in files.items()
            for child in TEST_MODULE.findall(file.read_text())
        ]
        self.files = {
            module: file
            for module, file in files.items()
            if not any(module[: len(test)] == test for test in for_tests)
        }
        self.code = {name: code_of(file) for name, file in self.files.items()}
        self.bound = {name: dict(bindings(code)) for name, code in self.code.items()}

    def defining_module(self, module: Module, path: list[str]) -> Module | None:
        """Follows re-exports. Returns None for a path into another crate."""
        is_child = (*module, path[0]) in self.files
        if path[0] not in ("crate", "super", "self") and not is_child:
            return None
        for segment in path:
            if segment == "crate":
                module = ()
            elif segment == "super":
                module = module[:-1]
            elif (*module, segment) in self.files:
                module = (*module, segment)
            elif segment in self.bound.get(module, {}):
                return self.defining_module(module, self.bound[module][segment])
            elif segment != "self":
                break
        return module


def module_of(file: Path, src: Path) -> Module:
    parts = file.relative_to(src).with_suffix("").parts
    is_root = parts in (("lib",), ("main",))
    return parts[:-1] if is_root or parts[-1] == "mod" else parts


def code_of(file: Path) -> str:
    return INLINE_TESTS.sub("", COMMENT_OR_LITERAL.sub("", file.read_text()))


def bindings(code: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each name that a `use` brings into scope, with its full path."""
    for tree in USE.findall(code):
        prefixes: list[list[str]] = [[]]
        path: list[str] = []
        for token in [*re.findall(r"\w+|[{},*]", tree), ","]:
            if token == "{":
                prefixes.append(prefixes[-1] + path)
                path = []
            elif token in (",", "}"):
                if path:
                    yield binding(prefixes[-1] + path)
                if token == "}":
                    prefixes.pop()
                path = []
            else:
                path.append(token)


def binding(path: list[str]) -> tuple[str, list[str]]:
    if "as" in path:
        return path[-1], path[:-2]
    return path[-2] if path[-1] == "self" else path[-1], path
