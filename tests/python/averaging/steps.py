"""Starts averaging steps on several members at once, and checks their results."""

import math

import numpy as np

import zwerm
from harness import LIMIT, until


def start(averagers, **options):
    """Starts a step on each averager. An option given as a list is one for each."""
    options.setdefault("timeout", LIMIT)
    return [
        averager.step(
            wait=False,
            **{k: v[i] if isinstance(v, list) else v for k, v in options.items()},
        )
        for i, averager in enumerate(averagers)
    ]


def outcomes(controls):
    """Returns each step's result, or its error."""

    def outcome(control):
        try:
            return control.result()
        except zwerm.Error as error:
            return error

    return [outcome(control) for control in controls]


def average(averagers, **options):
    """Runs a step on each averager, and returns the results."""
    return [control.result() for control in start(averagers, **options)]


def reach(controls, stage):
    """Waits until all steps are at ``stage``."""
    until(lambda: all(control.stage == stage for control in controls), stage)


def members(cluster, size, **options):
    """Returns arrays filled with 1, 2, 4 and 8, and an averager for each."""
    arrays = [np.full(size, 2.0**k, np.float32) for k in range(4)]
    return arrays, cluster.attach([[array] for array in arrays], **options)


def assert_whole(arrays, results):
    """Checks that the arrays of ``members`` hold the exact mean of one group."""
    assert all(result.members == results[0].members for result in results), results
    mean = np.float32(np.mean([2.0 ** int(name[1]) for name in results[0].members]))
    assert all((array == mean).all() for array in arrays)


def within_one_ulp(got, exact):
    """Returns whether two torch tensors agree to the precision of ``got``."""
    size = exact.to(got.dtype).abs()
    ulp = size.nextafter(size.new_tensor(math.inf)) - size
    return bool(((got.double() - exact).abs() <= ulp.double()).all())
