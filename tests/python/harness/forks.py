"""Runs trainers in processes that are forked after the slow imports."""

import contextlib
import faulthandler
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import runpy
import socket
import sys
import traceback
from functools import partial
from signal import SIGINT, default_int_handler, signal

import torch

from harness import LIMIT, until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "lightning",
        "peft",
        "pytest",
        "pytorch_lightning",
        "transformers.models.gpt2.modeling_gpt2",
        "transformers.models.llama.modeling_llama",
        "trl.trainer.grpo_trainer",
        "trl.trainer.sft_trainer",
        "zwerm.optimizer",
    ]
)


def _main(function, options, environment, folder, outcome):
    # A collection would otherwise copy every page of the imported modules.
    gc.freeze()
    os.environ.update(environment)
    os.chdir(folder)
    signal(SIGINT, default_int_handler)
    faulthandler.dump_traceback_later(LIMIT, exit=True)
    torch.set_num_threads(1)
    # As in a script that is run by a command, and not as in this test.
    multiprocessing.set_start_method("fork", force=True)
    with open(outcome.with_suffix(".log"), "w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    sys.stdout.reconfigure(line_buffering=True)
    try:
        outcome.write_bytes(pickle.dumps(function(**options)))
    except Exception:  # noqa: BLE001
        traceback.print_exc()
        raise SystemExit(1) from None


class Script:
    """Names a module's functions for a fork, without importing the module here."""

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        return partial(_call, self._module, name)

    def __repr__(self):
        return self._module.rpartition(".")[2].removesuffix("_scripts")


def _call(module, name, **options):
    return getattr(importlib.import_module(module), name)(**options)


def await_file(path):
    until(path.exists, path)


def command(words):
    """Runs a script as ``python WORDS`` would, and returns its numeric variables."""
    # The optimizer may have to look for the model among all objects.
    gc.unfreeze()
    sys.argv = [str(word) for word in words]
    names = runpy.run_path(sys.argv[0], run_name="__main__")
    return {k: v for k, v in names.items() if isinstance(v, int | float)}


class Fork:
    """One function call in a process of its own, with its output in a file."""

    def __init__(self, function, options, environment, folder, outcome):
        self._outcome = outcome
        self.process = _context.Process(
            target=_main, args=(function, options, environment, folder, outcome)
        )
        self.process.start()

    def output(self):
        with contextlib.suppress(FileNotFoundError):
            return self._outcome.with_suffix(".log").read_text()
        return ""

    def wait(self):
        self.process.join(3 * LIMIT)
        return self.process.exitcode

    def result(self):
        assert self.wait() == 0, self.output()
        return pickle.loads(self._outcome.read_bytes())

    def kill(self):
        self.process.kill()
        self.process.join()


class Forks:
    """Starts forks beside a cluster's agents, in a working directory for each node."""

    def __init__(self, cluster, folder):
        self._cluster, self._folder = cluster, folder
        self._started = []

    def folder(self, node):
        return self._folder / f"n{node}"

    def start(self, node, function, environment=(), **options):
        self.folder(node).mkdir(exist_ok=True)
        environment = {
            "ZWERM_AGENT": str(self._cluster.socket(node)),
            "RUN": self._cluster.run,
            **dict(environment),
        }
        outcome = self._folder / f"outcome-{len(self._started)}"
        fork = Fork(function, options, environment, self.folder(node), outcome)
        self._started.append(fork)
        return fork

    def start_ranks(self, node, ranks, function, **options):
        """Starts the ranks of one job, with the variables that torchrun sets."""
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        common = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "GLOO_SOCKET_IFNAME": "lo",
            "WORLD_SIZE": str(ranks),
            "LOCAL_WORLD_SIZE": str(ranks),
            "GROUP_RANK": "0",
            "OMP_NUM_THREADS": "1",
            "TORCHELASTIC_RUN_ID": "test",
        }
        places = ({"RANK": str(k), "LOCAL_RANK": str(k)} for k in range(ranks))
        return [self.start(node, function, common | own, **options) for own in places]

    def run(self, nodes, function, **options):
        """Runs the same call on that many nodes, and returns the results."""
        return results([self.start(k, function, **options) for k in range(nodes)])

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for fork in self._started:
            fork.kill()


def results(forks):
    """Returns the forks' results. Fails as soon as one does, as others may hang."""
    waiting = {fork.process.sentinel: fork for fork in forks}
    while waiting:
        ended = multiprocessing.connection.wait(waiting, 3 * LIMIT)
        assert ended, [fork.output() for fork in waiting.values()]
        for sentinel in ended:
            waiting.pop(sentinel).result()
    return [fork.result() for fork in forks]
