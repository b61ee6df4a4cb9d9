"""Seeded permutations. Saved states and the Rust crate rely on these exact orders."""

import operator
import secrets
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from zwerm.errors import InvalidArgument

_MAX_U64 = 2**64 - 1
_MIN_HALF_BITS = 4
_ROUNDS = 8
_CHUNK = 4096

# An array has the dtype uint64.
_IntOrArray = TypeVar("_IntOrArray", int, NDArray[Any])


def check_int(name: str, value: Any, least: int = 0, most: int = _MAX_U64) -> int:
    """Returns ``value`` as an int, or raises unless it is an integer in the range."""
    if not hasattr(value, "__index__") or not least <= operator.index(value) <= most:
        raise InvalidArgument(
            f"{name} is {value!r}, and must be a whole number from {least} to {most}"
        )
    return operator.index(value)


def _mix(x: _IntOrArray) -> _IntOrArray:
    """SplitMix64's step, which is one-to-one."""
    x = (x + 0x9E3779B97F4A7C15) & _MAX_U64
    x = ((x ^ (x >> 30)) * 0xBF58476D1CE4E5B9) & _MAX_U64
    x = ((x ^ (x >> 27)) * 0x94D049BB133111EB) & _MAX_U64
    mixed: _IntOrArray = x ^ (x >> 31)
    return mixed


class Keys:
    """A seeded hash. Sorting numbers by their keys shuffles them."""

    def __init__(self, *words: int) -> None:
        self._first = 0
        for word in words:
            self._first = _mix(self._first ^ word)
        self._second = _mix(self._first)

    def of(self, numbers: _IntOrArray) -> _IntOrArray:
        first: _IntOrArray = numbers ^ self._first
        second: _IntOrArray = _mix(first) ^ self._second
        return _mix(second)


class Range:
    """Like ``range``, with strided parts and a seeded order."""

    def __init__(self, start: int, stop: int | None = None, step: int = 1) -> None:
        try:
            self._range = (
                range(0, start, step) if stop is None else range(start, stop, step)
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgument(f"that is no range: {error}") from None
        self.start = self._range.start
        self.stop = self._range.stop
        self.step = step

    def __len__(self) -> int:
        return len(self._range)

    def __iter__(self) -> Iterator[int]:
        return iter(self._range)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Range) and self._range == other._range

    def __hash__(self) -> int:
        return hash(self._range)

    def __repr__(self) -> str:
        return f"Range({self.start}, {self.stop}, {self.step})"

    def part(self, index: int, count: int) -> "Range":
        """Returns every ``count``-th element, starting with the one at ``index``."""
        count = check_int("count", count, 1)
        start = self.start + check_int("index", index, 0, count - 1) * self.step
        return Range(start, self.stop, self.step * count)

    def shuffled(self, seed: int | None = None) -> Iterator[int]:
        """Yields each element once, in constant memory. No seed means a random one."""
        seed = secrets.randbits(64) if seed is None else check_int("seed", seed)
        length = (self._range[-1] - self.start) // self.step + 1 if self._range else 0
        indices = _permutation(check_int("the length", length), seed)
        return (self._range[index] for index in indices)


def random_range(
    start: int, stop: int | None = None, step: int = 1, *, seed: int | None = None
) -> Iterator[int]:
    """The elements of ``range(start, stop, step)``, in an order fixed by the seed."""
    return Range(start, stop, step).shuffled(seed)


def _permutation(length: int, seed: int) -> Iterator[int]:
    """Permutes ``range(length)`` by a Feistel network, skipping larger outputs."""
    half = max((max(length - 1, 0).bit_length() + 1) // 2, _MIN_HALF_BITS)
    keys = Keys(seed, length)
    mask = (1 << half) - 1
    size = 1 << (2 * half)
    for first in range(0, size, _CHUNK):
        x = np.arange(min(_CHUNK, size), dtype=np.uint64) + np.uint64(first)
        left = x >> half
        right = x & mask
        for number in range(_ROUNDS):
            left, right = right, (left ^ keys.of(right | (number << 32))) & mask
        found = (left << half) | right
        yield from found[found < np.uint64(length)].tolist()
