"""Decodes a record's bytes as pickle, JSON or raw, and guesses which they are."""

import io
import json
import pickle
from collections.abc import Callable
from typing import Any

Decode = Callable[[bytes], Any]


class _DataOnly(pickle.Unpickler):
    """An unpickler that refuses classes and functions, and so runs no code."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(
            f"it names the code {module}.{name}, which is run only with "
            "serializer=pickle.loads"
        )


def _unpickle(payload: bytes) -> Any:
    return _DataOnly(io.BytesIO(payload)).load()


def _parse(payload: bytes) -> Any:
    return json.loads(payload.decode())


NAMED: dict[str, Decode] = {"pickle": _unpickle, "json": _parse, "raw": bytes}


def guess(payloads: list[bytes]) -> str:
    """Returns the serializer that fits most payloads. The format does not record it."""

    def is_pickle(payload: bytes) -> bool:
        return b"\x80\x02" <= payload[:2] <= b"\x80\x05" and payload.endswith(b".")

    def is_json(payload: bytes) -> bool:
        try:
            _parse(payload)
        except (ValueError, RecursionError):
            return False
        return True

    for name, fits in (("pickle", is_pickle), ("json", is_json)):
        if 2 * sum(map(fits, payloads)) > len(payloads):
            return name
    return "raw"
