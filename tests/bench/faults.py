"""Strikes 100 MB rounds with single faults, and holds the delays to their bounds.

    faults.py NUMBER [SEED]

The exit status is 1 if a promise is broken or a bound is missed.
"""

import random
import statistics
import sys
import tempfile

from averaging.campaign import FAULTS, SILENT, Campaign
from harness import hosts


def main() -> int:
    if reason := hosts.Hosts.why_not():
        sys.exit(f"error: links cannot be cut here: {reason}")
    choice = random.Random(int(sys.argv[2]) if sys.argv[2:] else 0)
    faults = [FAULTS[index % len(FAULTS)] for index in range(int(sys.argv[1]))]
    choice.shuffle(faults)
    episodes = []
    with (
        tempfile.TemporaryDirectory(prefix="zwerm-faults-") as folder,
        hosts.Hosts(folder) as cluster,
    ):
        campaign = Campaign(cluster, 25_000_000, choice)
        for number, fault in enumerate(faults, 1):
            episodes.append(campaign.inject(fault))
            print(f"{number:4} {fault:15} {episodes[-1].held_up:5.2f} s")
        campaign.finish()

    usual = statistics.median(episode.round for episode in episodes)
    print(f"\nNo hang, no mixed tensor, no disagreement. A round takes {usual:.2f} s.")
    missed = 0
    for fault in sorted(set(faults), key=FAULTS.index):
        delays = [episode.held_up for episode in episodes if episode.fault == fault]
        bound = (6 if fault in SILENT else 2) + usual
        missed += max(delays) > bound
        print(
            f"{fault:15} {len(delays):3} times,"
            f" median {statistics.median(delays):.2f} s,"
            f" longest {max(delays):.2f} s, bound {bound:.2f} s"
            f" {'MISSED' if max(delays) > bound else 'met'}"
        )
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
