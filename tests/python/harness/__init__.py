"""What the tests of every service share: clusters, networks, faults and waiting."""

from harness.cluster import Cluster
from harness.paths import EXAMPLES, ROOT, program
from harness.processes import memory, peak_memory
from harness.waiting import LIMIT, until

__all__ = [
    "EXAMPLES",
    "LIMIT",
    "ROOT",
    "Cluster",
    "memory",
    "peak_memory",
    "program",
    "until",
]
