"""One member of zwerm, Gloo or hivemind, which takes commands from its input.

    member.py SYSTEM RANK BYTES PLACE VARIANT

Only the call that averages is timed. Every system gets the same torch tensor, in
ordinary memory unless the variant is ``empty``. It must leave the mean in that tensor:
of all members, or in the variant ``ring``, of the member and its two neighbours.
"""

import json
import math
import sys
import time
from collections.abc import Callable
from typing import Any

import torch

MEMBERS = 4


def neighbours(rank: int) -> list[int]:
    return [(rank + 1) % MEMBERS, (rank - 1) % MEMBERS]


def answer(value: Any) -> None:
    print(json.dumps(value), flush=True)


class Zwerm:
    def __init__(self, rank: int, tensor: torch.Tensor, place: str) -> None:
        import zwerm

        variant = sys.argv[5]
        if variant == "empty":
            tensor = zwerm.empty(tensor.shape, tensor.dtype)
        self.averager = zwerm.Averager(
            [tensor],
            run=f"bench {tensor.numel()} {variant}",
            codec="int8" if variant == "int8" else "none",
            target_group_size=MEMBERS,
            min_group_size=MEMBERS,
            agent=f"{place}/n{0 if variant == 'one agent' else rank}/agent.sock",
        )
        self.tensor = tensor
        answer(None)

    def average(self) -> None:
        self.averager.step()


class Gloo:
    def __init__(self, rank: int, tensor: torch.Tensor, place: str) -> None:
        answer(None)
        store = f"file://{place}/gloo-{tensor.numel()}"
        torch.distributed.init_process_group(
            "gloo", store, rank=rank, world_size=MEMBERS
        )
        self.tensor = tensor

    def average(self) -> None:
        torch.distributed.all_reduce(self.tensor)
        self.tensor /= MEMBERS


class ZwermRing:
    def __init__(self, rank: int, tensor: torch.Tensor, place: str) -> None:
        import zwerm

        self.sharing = zwerm.Sharing(
            [tensor],
            run=f"ring {tensor.numel()}",
            rank=rank,
            min_members=MEMBERS,
            agent=f"{place}/n{rank}/agent.sock",
        )
        self.tensor = tensor
        answer(None)

    def average(self) -> None:
        self.sharing.step()


class GlooRing(Gloo):
    """All four transfers at once, into buffers that are kept, and sums in place."""

    def __init__(self, rank: int, tensor: torch.Tensor, place: str) -> None:
        super().__init__(rank, tensor, place)
        self.inboxes = {k: torch.zeros_like(tensor) for k in neighbours(rank)}

    def average(self) -> None:
        dist = torch.distributed
        requests = [dist.irecv(inbox, k) for k, inbox in self.inboxes.items()]
        requests += [dist.isend(self.tensor, k) for k in self.inboxes]
        for request in requests:
            request.wait()
        for count, inbox in enumerate(self.inboxes.values(), 2):
            self.tensor.lerp_(inbox, 1 / count)


class Hivemind:
    """With the quickest settings that were found, and nothing that reaches out."""

    def __init__(self, rank: int, tensor: torch.Tensor, place: str) -> None:
        import hivemind

        dht = hivemind.DHT(
            initial_peers=json.loads(place) if rank else None,
            host_maddrs=["/ip4/127.0.0.1/tcp/0"],
            nat_port_map=False,
            auto_nat=False,
            use_ipfs=False,
            use_relay=False,
            start=True,
        )
        self.averager = hivemind.DecentralizedAverager(
            [tensor],
            dht,
            prefix="bench",
            target_group_size=MEMBERS,
            min_group_size=MEMBERS,
            min_matchmaking_time=1.0,
            request_timeout=0.5,
            start=True,
        )
        with self.averager.get_tensors() as tensors:
            self.tensor = tensors[0]
        answer([str(address) for address in dht.get_visible_maddrs()])

    def average(self) -> None:
        self.averager.step(timeout=120)


def timed(call: Callable[[], None]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def main() -> None:
    name, place = sys.argv[1], sys.argv[4]
    rank, size = int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    kind = {"zwerm": Zwerm, "gloo": Gloo, "hivemind": Hivemind}[name]
    mean = (MEMBERS - 1) / 2
    if sys.argv[5] == "ring":
        kind = {"zwerm": ZwermRing, "gloo": GlooRing}[name]
        mean = (rank + sum(neighbours(rank))) / 3
    system = kind(rank, torch.zeros(size // 4), place)
    for line in sys.stdin:
        command, turn = line.split()
        if command == "fill":
            system.tensor.fill_(rank + int(turn))
            answer(None)
        elif command == "average":
            answer(timed(system.average))
        else:
            low, high = map(float, system.tensor.aminmax())
            right = mean + int(turn)
            answer(max(right - low, high - right) if low <= high else math.inf)


if __name__ == "__main__":
    main()
