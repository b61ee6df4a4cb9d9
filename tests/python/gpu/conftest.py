import json

import pytest


@pytest.fixture
def figure(record_property):
    """Records a figure for the check's table, beside a peer's from the same run."""

    def record(what, unit, ours, peer, theirs):
        record_property(
            "figure",
            json.dumps(
                {
                    "what": what,
                    "unit": unit,
                    "ours": ours,
                    "peer": peer,
                    "theirs": theirs,
                }
            ),
        )

    return record
