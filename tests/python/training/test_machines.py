"""The ranks of a DDP or FSDP2 job as one member, on Gloo."""

from contextlib import nullcontext

import pytest
from safetensors.torch import load_file
from torch.optim.lr_scheduler import ExponentialLR

from harness import Cluster, until
from sharing.graphs import assert_close, d_psgd, set_graph
from training.machines import Machine, digests
from training.toy import (
    Background,
    ToyTrainer,
    adam,
    backward,
    batch,
    checksum,
    flat,
    model,
    normed,
    sgd,
)

pytestmark = pytest.mark.usefixtures("own_run")


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("machines"), nodes=3) as cluster:
        yield cluster, [Machine(cluster, 1, "fsdp"), Machine(cluster, 2, "ddp")]


@pytest.fixture
def own_run(lab, request):
    lab[0].run = request.node.name[-100:]


def test_sharded_replicated_and_plain_members_train_as_one_process_would(lab):
    cluster, machines = lab
    plain = ToyTrainer(cluster, 0, min_members=3)
    said = digests(plain)
    for machine in machines:
        machine.start("sgd", 10, min_members=3)
    plain.train_to(10)
    for machine in machines:
        assert machine.outcome() == {"began": 0, **said, "steps": 10}

    reference = model(0)
    optimizer = sgd(reference)
    for step in range(10):
        backward(reference, *(batch(k, step) for k in (0, 10, 11, 20, 21)))
        optimizer.step()
    assert (flat(plain.net) - flat(reference)).abs().max() < 1e-5


def test_sharded_replicated_and_plain_members_gossip_as_one_process_would(lab):
    cluster, machines = lab
    set_graph(cluster, [(0, 1), (1, 2)])
    plain = ToyTrainer(cluster, 0, mode="gossip", rank=0)
    for rank, machine in enumerate(machines, 1):
        machine.start("sgd", 6, mode="gossip", rank=rank)
    plain.train_to(6)
    assert [machine.outcome()["steps"] for machine in machines] == [6, 6]

    def data(rank, step):
        return [batch(k, step) for k in ([0], [10, 11], [20, 21])[rank]]

    assert_close(flat(plain.net), d_psgd([(0, 1), (1, 2)], 6, 1, data)[0])


@pytest.mark.parametrize("mode", [{}, {"mode": "diloco", "sync_every": 3}], ids=str)
@pytest.mark.parametrize("first", [0, 1], ids=["fsdp first", "ddp first"])
def test_all_ranks_catch_up_and_can_be_donors(lab, mode, first):
    cluster, machines = lab
    one, other = machines[first], machines[1 - first]
    plain = ToyTrainer(cluster, 0, adam, min_members=1, **mode)
    said = digests(plain)
    plain.train_to(1)
    one.start("adam", 20, min_members=2, **mode)
    # The plain member leaves after one round together, so the other joiners find `one`.
    until(lambda: plain.step() or plain.optimizer.members == ["n0", f"n{1 + first}"])
    plain.optimizer.close(wait=False)
    until(lambda: len(cluster.members()) == 1)
    other.start("adam", 5, min_members=2, **mode)
    joined = other.outcome()
    last = ToyTrainer(cluster, 0, adam, min_members=1, **mode)
    later = digests(last)
    with Background([last]):
        theirs = one.outcome()

    assert theirs["began"] > 0 and joined["began"] > theirs["began"]
    for ours in (said, joined, later):
        rounds = [n for n in ours.keys() & theirs.keys() if n.isdigit()]
        assert rounds and all(ours[n] == theirs[n] for n in rounds)


@pytest.mark.parametrize("mode", ["gradients", "local"])
def test_all_ranks_hold_the_whole_model_and_drop_a_bad_contribution(lab, mode):
    cluster, machines = lab
    options = {"mode": mode, "sync_every": 1, "min_members": 1}
    average, said = model(7), {}
    extra = {"average": average}
    plain = ToyTrainer(cluster, 0, adam, normed(0), extra_state=extra, **options)
    scheduler = ExponentialLR(plain.optimizer, 0.999)
    plain.optimizer.on_round(lambda n: said.update({str(n): checksum(plain.net)}))
    step = plain.step
    plain.step = lambda: (step(), scheduler.step())
    # Adam's step does not grow with its gradient.
    blames = (
        pytest.warns(match="contribution of n[12]") if mode == "gradients" else None
    )
    with blames or nullcontext(), Background([plain]) as training:
        training.round_of([plain])
        for machine in machines:
            machine.start("whole", 12, **options)
        outcomes = [machine.outcome() for machine in machines]
    for theirs in outcomes:
        assert theirs.pop("average") == checksum(average)
        assert theirs["lag"] == 0
        rounds = theirs.keys() & said.keys()
        assert len(rounds) > 5 and all(theirs[n] == said[n] for n in rounds)


def test_all_ranks_get_the_same_error(lab):
    for machine in lab[1]:
        machine.start("sgd", 1, min_members=3, timeout=1)
        assert machine.outcome() == {"error": "Timeout"}


@pytest.mark.parametrize("mode", [{}, {"mode": "diloco", "sync_every": 3}], ids=str)
def test_machines_end_with_one_model_that_the_agents_keep(lab, mode, tmp_path):
    cluster, machines = lab
    for machine, steps in zip(machines, [4, 11], strict=True):
        machine.start("end", steps, checkpoint_every=2, **mode)
    first, second = (machine.outcome() for machine in machines)
    assert first == second
    assert first["samples"] == 2 * 8 * (4 + 11)
    cluster.zwerm("train", "save", cluster.run, tmp_path)
    saved = normed(9)
    saved.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert checksum(saved) == first["model"]


def test_gloo_is_done_with_its_tensors_before_python_ends(lab):
    source = """
        import atexit, pathlib, torch, torch.distributed as dist
        last = torch.ones(4)
        atexit.register(lambda: print(last._use_count()))
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        inner = torch.optim.SGD([torch.zeros(4, requires_grad=True)])
        zwerm.Optimizer(inner, RUN, process_group=dist.group.WORLD).close(wait=False)

        # As on a busy machine, Gloo's threads lose their core to the one they wake.
        core, least = {min(os.sched_getaffinity(0))}, os.sched_param(0)
        os.sched_setaffinity(0, core)
        for thread in pathlib.Path("/proc/self/task").iterdir():
            if "gloo" in (thread / "comm").read_text():
                os.sched_setaffinity(int(thread.name), core)
                os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, least)
        dist.all_reduce(last)
    """
    script = lab[0].script(0, source)
    assert (script.communicate()[0], script.returncode) == ("1\n", 0)
