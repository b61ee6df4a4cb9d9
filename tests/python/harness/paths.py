"""Where the tests find the checkout, their data and the built programs."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
TESTS = ROOT / "tests/python"
EXAMPLES = ROOT / "agent/python/examples"


def program():
    """Returns the path of the console, beside which the other programs lie."""
    folder = os.environ.get("ZWERM_TEST_PROGRAMS")
    assert folder, "run `make test`, or name the folder of zwerm in ZWERM_TEST_PROGRAMS"
    return Path(folder, "zwerm")
