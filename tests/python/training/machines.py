"""The ranks of a DDP or FSDP2 job, each a process of ``ranked_trainer.py``."""

import hashlib
import json
from pathlib import Path

from training.toy import flat

TRAINER = Path(__file__).with_name("ranked_trainer.py")


class Machine:
    """The ranks of one member, which take each training job from their input."""

    def __init__(self, cluster, node, kind, ranks=2, backend="gloo", device="cpu"):
        self._cluster = cluster
        store = cluster.folder / f"{kind}-{backend}"
        job = [kind, store, str(node), backend, device, str(ranks)]
        self._ranks = [cluster.spawn(node, TRAINER, *job, str(k)) for k in range(ranks)]

    def start(self, inner, rounds, **options):
        order = [self._cluster.run, inner, rounds, {"timeout": 60, **options}]
        for rank in self._ranks:
            print(json.dumps(order), file=rank.stdin, flush=True)

    def outcome(self):
        lines = [rank.stdout.readline() for rank in self._ranks]
        assert all(lines), "a rank has crashed or hung: its stack is in stderr"
        first, *others = map(json.loads, lines)
        assert all(other == first for other in others)
        return first


def digests(member):
    """Returns a dict that gets a hash of the parameters after each round."""
    said = {}

    @member.optimizer.on_round
    def record(number):
        said[str(number)] = hashlib.sha256(
            flat(member.net).numpy().tobytes()
        ).hexdigest()

    return said
