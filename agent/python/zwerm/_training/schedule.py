"""The run's count of steps, and keeping a member's schedulers where the run's are.

A scheduler is either *given*, and stepped here, or *found*, and stepped by the script.
The script does that after ``step()`` has returned, so within a step a found scheduler
is one *stride* short of its position. A stride is what the script advances it by after
every step: 1 as a rule, and 0 for a schedule by epochs.

Every rank has its own schedulers, and all ranks call every method.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch

from zwerm._training import hyperparameters, scheduler_state
from zwerm._training.combined import parts_of
from zwerm._training.discovery import find_schedulers
from zwerm._training.model import Model
from zwerm._training.options import takes_argument
from zwerm._training.rounds import Round
from zwerm._training.scheduler_state import position

_SCHEDULED = ("lr", "momentum", "betas")
"""What torch's schedulers set. A group's other numbers may be optimizer state."""

_SEARCH_AT = {8**power for power in range(12)}
"""A search is slow, and a script may set the rate itself at every step."""


class Schedule:
    def __init__(
        self, inner: torch.optim.Optimizer, model: Model, given: list[Any]
    ) -> None:
        self.steps = 0
        self._inner, self._model = inner, model
        self._given: dict[str, Any] = {}
        self._found: WeakValueDictionary[str, Any] = WeakValueDictionary()
        for scheduler in given:
            self._given[self._new_key(scheduler)] = scheduler
        self._shared_steps = 0
        self._targets: dict[str, int] = {}
        """The positions after the last round, as ``_shared_steps`` is its count."""
        self._strides: dict[str, int] = {}
        self._last_moves: dict[str, int] = {}
        self._left_at: dict[str, int] = {}
        """The positions when the last step returned."""
        self._is_in_step = self._has_stepped = self._follows_round = False
        self._has_searched = False
        self._left_rate: float | None = None
        self._unexplained = 0
        """How often the script has changed the rate without a known scheduler."""
        if self._has_initial_rates():
            self._find()
        self._base = self._capture()
        """A state at or before the targets. A scheduler cannot step back, so one that
        is ahead of the run starts from this again."""

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds the optimizer's ``step()``."""
        self.prepare()
        for key, now in self._positions().items():
            if key in self._left_at:
                # One move alone may be the end of an epoch.
                move = max(0, now - self._left_at[key])
                self._strides[key] = min(move, self._last_moves.get(key, move))
                self._last_moves[key] = move
            if self._follows_round:
                self._targets[key] = now
        self._is_in_step, self._follows_round = True, False
        try:
            yield
        finally:
            self._is_in_step = False
            self._left_at, self._left_rate = self._positions(), self._rate()

    def prepare(self) -> None:
        """Finds the schedulers that the script has made since the optimizer."""
        if self._has_stepped:
            self._explain_rate()
            return
        self._has_searched = bool(self._base["states"]) or self._has_initial_rates()
        new = self._find() if self._has_searched else []
        is_new = not self._base["states"].keys().isdisjoint(new)
        # As with weights, what the script has loaded counts only at the run's start.
        positions = self._positions().items() if self.steps else ()
        if is_new or any(self._targets.get(key, at) != at for key, at in positions):
            self._rebuild()
        self._has_stepped = True
        self._base = self._capture()

    def count(self) -> None:
        """The wrapped optimizer has stepped."""
        self._advance_to(self.steps + 1)

    def describe(self) -> dict[str, Any]:
        """Fields for the note."""
        places: dict[str, Any] = {
            key: {"position": at, "stride": self._strides.get(key, 1)}
            for key, at in self._settled().items()
        }
        for key, scheduler in self._found.items():
            if takes_argument(scheduler.step):
                # It goes by a metric, so the others cannot step it to the same place.
                state = hyperparameters.read(scheduler.state_dict())
                places[key] = {"state": state, "settings": self._settings()}
        return {"position": self.steps, "schedulers": places}

    def follow(self, committed: Round) -> None:
        """Goes to where the member is that got furthest in the round."""
        furthest = committed.furthest
        self._advance_to(furthest.position)
        self._shared_steps, self._targets = self.steps, {}
        for key, place in furthest.schedulers.items():
            if "position" in place:
                self._targets[key] = place["position"]
                self._strides.setdefault(key, place["stride"])
            elif key in self._found and not furthest.left_out:
                own = self._found[key]
                own.load_state_dict({**own.state_dict(), **place["state"]})
                self._apply_settings(place["settings"])
                own._last_lr = [group["lr"] for group in own.optimizer.param_groups]
        if any(self._targets.get(key, at) < at for key, at in self._settled().items()):
            self._rebuild()
        else:
            self._reach_targets()
        self._follows_round = self._has_stepped
        if self._has_stepped and not self._has_searched:
            # A ReduceLROnPlateau leaves no sign of itself. Nobody waits for this now.
            self._has_searched = True
            self._find()
        if self._has_stepped:
            self._base = self._capture()

    def save(self, own: bool) -> dict[str, Any]:
        """As of the last round, or with ``own`` as of now."""
        awaited = self._base["states"].keys() - self._schedulers().keys()
        if own and (self._has_stepped or not awaited):
            base, steps, targets = self._capture(), self.steps, self._settled()
        else:
            base, targets = self._base, dict(self._targets)
            steps = self.steps if own else self._shared_steps
        states, given = dict(base["states"]), next(iter(self._given), None)
        return {
            "position": steps,
            "scheduler": states.pop(given, None),
            "schedule": {
                **base,
                "states": states,
                "given": given,
                "targets": targets,
                "strides": dict(self._strides),
            },
        }

    def restore(self, saved: dict[str, Any]) -> None:
        """The optimizer's groups have been restored."""
        self.steps = self._shared_steps = saved["position"]
        record = scheduler_state.copy(saved.get("schedule", {}))
        self._targets = record.pop("targets", {})
        self._strides = record.pop("strides", {}) | self._strides
        given = record.pop("given", next(iter(self._given), None))
        self._base = {**self._capture(), "states": {}, **record}
        if given and saved["scheduler"] is not None:
            self._base["states"][given] = scheduler_state.copy(saved["scheduler"])
        self._follows_round = False
        self._rebuild()

    def _schedulers(self) -> dict[str, Any]:
        return {**self._given, **self._found}

    def _positions(self) -> dict[str, int]:
        return {key: position(scheduler) for key, scheduler in self._found.items()}

    def _settled(self) -> dict[str, int]:
        """Where the found schedulers will be when the next step begins."""
        return {
            key: at + (self._strides.get(key, 1) if self._is_in_step else 0)
            for key, at in self._positions().items()
        }

    def _advance_to(self, steps: int) -> None:
        for scheduler in self._given.values():
            _advance(scheduler, steps - self.steps)
        self.steps = max(self.steps, steps)

    def _reach_targets(self) -> None:
        for key, at in self._settled().items():
            missing = self._targets.get(key, at) - at
            if missing > 0 and not takes_argument(self._found[key].step):
                _advance(self._found[key], missing)
        self._left_at, self._left_rate = {}, None

    def _rebuild(self) -> None:
        base = self._base
        saved = {k: s for k, s in self._schedulers().items() if k in base["states"]}
        for key, scheduler in saved.items():
            sources = zip(self._order(scheduler), base["orders"][key], strict=False)
            own, state = scheduler.state_dict(), base["states"][key]
            scheduler.load_state_dict(scheduler_state.merge(own, state, dict(sources)))
        if saved:
            self._apply_settings(base["settings"])
        for key in saved.keys() & self._given.keys():
            _advance(saved[key], self.steps - base["steps"])
        self._reach_targets()

    def _capture(self) -> dict[str, Any]:
        schedulers = self._schedulers()
        states = {key: each.state_dict() for key, each in schedulers.items()}
        for key in states.keys() - self._given.keys():
            states[key] = scheduler_state.without_code(states[key])
        return {
            "steps": self.steps,
            "states": scheduler_state.copy(states),
            "orders": {key: self._order(each) for key, each in schedulers.items()},
            "settings": self._settings() if schedulers else [],
        }

    def _settings(self) -> list[dict[str, Any]]:
        numbers = map(hyperparameters.read, self._model.groups())
        return [{key: own[key] for key in _SCHEDULED if key in own} for own in numbers]

    def _apply_settings(self, settings: list[dict[str, Any]]) -> None:
        for group, numbers in zip(self._model.groups(), settings, strict=False):
            hyperparameters.write(group, numbers)

    def _has_initial_rates(self) -> bool:
        """Making a scheduler leaves them in the groups."""
        return any("initial_lr" in group for group in self._inner.param_groups)

    def _rate(self) -> float | None:
        """A tensor is not read, since that would wait for its GPU."""
        rate = self._inner.param_groups[0].get("lr")
        return rate if isinstance(rate, float) else None

    def _explain_rate(self) -> None:
        """A change that no known scheduler has made may be a new scheduler's."""
        if self._left_rate in (None, self._rate()):
            return
        if self._positions().items() <= self._left_at.items():
            self._unexplained += 1
            if self._unexplained in _SEARCH_AT and self._find():
                self._unexplained = 0

    def _find(self) -> list[str]:
        """Returns the keys of those that are new. It looks at all objects."""
        known = set(map(id, self._schedulers().values()))
        found = find_schedulers([self._inner, *parts_of(self._inner)])
        new = [scheduler for scheduler in found if id(scheduler) not in known]
        # Two of one class on one optimizer must get the same keys on every member.
        new.sort(key=lambda each: str(scheduler_state.without_code(each.state_dict())))
        keys = []
        for scheduler in new:
            keys.append(self._new_key(scheduler))
            self._found[keys[-1]] = scheduler
        return keys

    def _names(self, scheduler: Any) -> list[list[str]]:
        optimizer = getattr(scheduler, "optimizer", self._inner)
        return self._model.names_in(optimizer.param_groups)

    def _order(self, scheduler: Any) -> list[int]:
        optimizer = getattr(scheduler, "optimizer", self._inner)
        if len(optimizer.param_groups) == 1:
            return [0]
        return self._model.group_order(self._names(scheduler))

    def _new_key(self, scheduler: Any) -> str:
        """It names the scheduler between members: by its class and its parameters."""
        names = [name for group in self._names(scheduler) for name in group]
        first = min(self._model.trained_among(names), default="nothing")
        key = f"{type(scheduler).__name__} of {first}"
        while key in self._schedulers():
            key += "'"
        return key


def _advance(scheduler: Any, steps: int) -> None:
    if steps > 0 and hasattr(scheduler, "optimizer"):
        # Otherwise torch warns a joiner that the scheduler steps before the optimizer.
        scheduler.optimizer._opt_called = True
    for _ in range(steps):
        scheduler.step()
