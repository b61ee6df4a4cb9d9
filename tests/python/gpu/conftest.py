"""Reports to the GPU check line by line, so a part that is stopped loses nothing."""

import json
import os

import pytest


def report(**entry):
    if path := os.environ.get("ZWERM_TEST_REPORT"):
        with open(path, "a") as file:
            print(json.dumps(entry), file=file)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    result = yield
    if result.failed:
        why = call.excinfo.exconly(tryshort=True).split("\n")[0][:200]
        report(failures={item.name: why})
    elif result.skipped:
        report(skips={item.name: str(call.excinfo.value)})
    elif call.when == "call":
        report(passed=item.name)
    return result


@pytest.fixture
def figure():
    """Records a figure for the check's table, beside a peer's from the same run."""

    def record(what, unit, ours, peer, theirs):
        values = {"ours": ours, "peer": peer, "theirs": theirs}
        report(figure={"what": what, "unit": unit, **values})

    return record
