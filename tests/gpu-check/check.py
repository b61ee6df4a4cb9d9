"""Tests and measures zwerm on this machine's GPU. It needs no network and no model.

The exit status is 1 if a part fails, and 2 if the machine cannot be checked.
"""

import argparse
import json
import signal
import sys
from collections import Counter
from dataclasses import asdict
from pathlib import Path

import host
import parts


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="./run", description=__doc__)
    names = ", ".join(parts.PARTS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{names}; or all")
    parser.add_argument("--cpu", action="store_true", help="on the CPU, at small sizes")
    parser.add_argument(
        "--out",
        type=Path,
        default="gpu-check-out",
        metavar="DIR",
        help="for each part's log, and results.json (default: %(default)s)",
    )
    parser.add_argument(
        "--limit",
        type=float,
        default=450,
        metavar="SECONDS",
        help="after which a part is stopped, and fails (default: %(default)s)",
    )
    given = parser.parse_intermixed_args()
    if unknown := [part for part in given.parts if part not in parts.PARTS]:
        parser.error(f"there is no part {unknown[0]!r}: the parts are {names}")
    return given


def table(results: list[parts.Result]) -> str:
    lines = [f"{'PART':10}{'RESULT':9}{'SECONDS':>7}  DETAIL"]
    for result in results:
        counts = f"{result.passed} passed, {len(result.failures)} failed"
        details = [f"{counts}, {len(result.skips)} not run"]
        details += [f"failed: {name}: {why}" for name, why in result.failures.items()]
        reasons = Counter(result.skips.values())
        details += [f"{count} not run: {why}" for why, count in reasons.items()]
        details += [
            f"{f['what']:40}{number(f['ours']):>8} {f['unit']:10}"
            f"{f['ours'] / f['theirs']:6.2f} x {f['peer']} ({number(f['theirs'])})"
            for f in result.figures
        ]
        lead = f"{result.part:10}{result.verdict:9}{result.seconds:7.0f}"
        lines += [f"{'' if k else lead:28}{text}" for k, text in enumerate(details)]
    return "\n".join(lines)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main() -> int:
    given = arguments()
    # A part's processes are then stopped, as they are on Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        machine, environment = host.prepare(given.cpu)
        given.out.mkdir(parents=True, exist_ok=True)
    except (host.Unfit, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    device = machine["gpus"][0] if machine["gpus"] else "the CPU"
    print(f"{machine['zwerm']} on {device}, with torch {machine['torch']}", flush=True)
    results, status = [], 0
    try:
        for part in dict.fromkeys(given.parts or parts.PARTS):
            print(f"running {part}", file=sys.stderr, flush=True)
            results.append(parts.run(part, environment, given.out, given.limit))
            each = [asdict(result) | {"verdict": result.verdict} for result in results]
            document = json.dumps({"host": machine, "parts": each}, indent=2)
            (given.out / "results.json").write_text(document + "\n")
    except KeyboardInterrupt:
        status = 130
    print(f"\n{table(results)}\n\nLogs and results.json are in {given.out}.")
    return status or int(any(result.failures for result in results))


if __name__ == "__main__":
    sys.exit(main())
