"""Starts averaging steps on several members at once, and checks their results."""

import math

import numpy as np

import zwerm
from harness import LIMIT, until


def start(averagers, **options):
    """An option given as a list has a value for each member."""
    options.setdefault("timeout", LIMIT)
    return [
        averager.step(
            wait=False,
            **{k: v[i] if isinstance(v, list) else v for k, v in options.items()},
        )
        for i, averager in enumerate(averagers)
    ]


def outcomes(controls):
    """Each step's result, or its error."""

    def outcome(control):
        try:
            return control.result()
        except zwerm.Error as error:
            return error

    return [outcome(control) for control in controls]


def average(averagers, **options):
    return [control.result() for control in start(averagers, **options)]


def reach(controls, stage):
    until(lambda: all(control.stage == stage for control in controls), stage)


def members(cluster, size, **options):
    """Arrays of 1, 2, 4 and 8, and a member for each."""
    arrays = [np.full(size, 2.0**k, np.float32) for k in range(4)]
    return arrays, cluster.attach([[array] for array in arrays], **options)


def assert_whole(arrays, results):
    assert all(result.members == results[0].members for result in results), results
    mean = np.float32(np.mean([2.0 ** int(name[1]) for name in results[0].members]))
    assert all((array == mean).all() for array in arrays)


def within_one_ulp(got, exact):
    """Of torch tensors, by the precision of ``got``."""
    size = exact.to(got.dtype).abs()
    ulp = size.nextafter(size.new_tensor(math.inf)) - size
    return bool(((got.double() - exact).abs() <= ulp.double()).all())
