"""Fails on an import cycle between modules, and on a service that imports another.

Usage: imports.py FOLDER...   Each is a crate's `src` or a Python package.
"""

import sys
from pathlib import Path

from import_graph import cycles, imports_between_services
from python_imports import imports_of_package
from rust_imports import imports_of_crate


def main(folders: list[Path]) -> int:
    faults: list[str] = []
    for folder in folders:
        is_python = (folder / "__init__.py").exists()
        imports = imports_of_package(folder) if is_python else imports_of_crate(folder)
        if not any(folder.rglob("*.py" if is_python else "*.rs")):
            faults.append(f"{folder} has no source files")
        faults += [*cycles(imports), *imports_between_services(imports)]
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main([Path(folder) for folder in sys.argv[1:]]))
