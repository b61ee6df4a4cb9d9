"""Adds the programs to the pure wheel, as files that pip installs in ``bin``."""

import argparse
import base64
import hashlib
import stat
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo


def record_line(path: str, content: bytes) -> str:
    digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=")
    return f"{path},sha256={digest.decode()},{len(content)}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pure", type=Path)
    parser.add_argument("programs", type=Path, nargs="+")
    parser.add_argument("--platform", required=True, help="the wheel's platform tag")
    parser.add_argument("--out", type=Path, required=True, help="a folder")
    arguments = parser.parse_args()

    release = arguments.pure.name.removesuffix("-py3-none-any.whl")
    tag = f"py3-none-{arguments.platform}"
    scripts = f"{release}.data/scripts/"
    record = f"{release}.dist-info/RECORD"

    files = {
        scripts + program.name: program.read_bytes() for program in arguments.programs
    }
    with ZipFile(arguments.pure) as pure:
        files |= {path: pure.read(path) for path in pure.namelist()}
    del files[record]
    files[f"{release}.dist-info/WHEEL"] = (
        f"Wheel-Version: 1.0\nGenerator: zwerm\nRoot-Is-Purelib: false\nTag: {tag}\n"
    ).encode()
    lines = [record_line(path, content) for path, content in files.items()]
    files[record] = "".join([*lines, f"{record},,\n"]).encode()

    with ZipFile(arguments.out / f"{release}-{tag}.whl", "w") as wheel:
        for path, content in files.items():
            entry = ZipInfo(path)
            mode = 0o755 if path.startswith(scripts) else 0o644
            entry.external_attr = (stat.S_IFREG | mode) << 16
            wheel.writestr(entry, content, ZIP_DEFLATED)


if __name__ == "__main__":
    main()
