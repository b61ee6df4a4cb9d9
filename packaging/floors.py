"""Fails if a program needs more of its host's libraries than ``make dist`` promises."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Iterator

Version = tuple[int, ...]

# Those of glibc and GCC, which every host has, and those of `zwermd fetch-libtorch`.
LIBRARIES = re.compile(
    r"(ld-linux[\w-]*|lib(c|dl|m|pthread|rt|util|gcc_s|stdc\+\+|c10|torch_cpu))\.so[.\d]*"
)


def parse(name: str) -> tuple[str, Version]:
    """Splits ``GLIBC_2.28``. A name like ``GLIBC_PRIVATE`` is a family of its own."""
    match = re.fullmatch(r"(\w+)_(\d[.\d]*)", name)
    if not match:
        return name, ()
    return match[1], tuple(map(int, match[2].split(".")))


def readelf(program: str, part: str) -> str:
    command = ["readelf", "--wide", part, program]
    untranslated = {**os.environ, "LC_ALL": "C"}
    return subprocess.check_output(command, text=True, env=untranslated)


def needed_versions(program: str) -> list[str]:
    needs = readelf(program, "--version-info").partition("Version needs section")[2]
    return sorted(set(re.findall(r"Name: (\S+)", needs)), key=parse)


def problems(program: str, floors: dict[str, Version]) -> Iterator[str]:
    imports = re.findall(r" UND (\w+)@(\S+)", readelf(program, "--dyn-syms"))
    versions = needed_versions(program)
    if not versions:
        yield "needs no symbol version, so it is not linked against glibc"
    for name in versions:
        family, version = parse(name)
        if family not in floors or version > floors[family]:
            symbols = [symbol for symbol, needed in imports if needed == name]
            yield f"needs {name}, for {', '.join(symbols) or 'its format'}"

    libraries = re.findall(r"\(NEEDED\).*\[(.*)\]", readelf(program, "--dynamic"))
    for library in libraries:
        if not LIBRARIES.fullmatch(library):
            yield f"needs {library}, which a host may lack"

    # An exception that libgcc_s has thrown crashes any other unwinder.
    if "libstdc++.so.6" in libraries and "_Unwind_Resume" not in dict(imports):
        yield "has an unwinder of its own, beside that of libstdc++"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="+")
    parser.add_argument("--floors", nargs="+", required=True, help="such as GLIBC_2.28")
    arguments = parser.parse_args()
    floors = dict(map(parse, arguments.floors))

    errors = []
    for program in arguments.programs:
        name = os.path.basename(program)
        newest = {parse(version)[0]: version for version in needed_versions(program)}
        print(f"{name} needs", *newest.values())
        errors += [f"error: {name} {problem}" for problem in problems(program, floors)]
    if errors:
        errors.append(
            "For a symbol of the worker's C++, define it in agent/torch/backports.cpp, "
            "or build with an older GCC."
        )
        sys.exit("\n".join(errors))


if __name__ == "__main__":
    main()
