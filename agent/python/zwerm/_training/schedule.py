"""Keeps the run's step count, and keeps a member's LR schedulers in step with it.

Start at ``Schedule.sync_to_round``, which aligns the members after each round. Every
rank has its own schedulers, and all ranks call every method.

- A *given* scheduler was passed to ``zwerm.Optimizer``, and is stepped here.
- A *found* scheduler was discovered by a search, and is stepped by the script.
- A *target* is the step count that a found scheduler has on all members after a round.
- A *stride* is how far the script advances a found scheduler after every step: usually
  1, and 0 for a schedule by epochs. The script does so after ``step()`` has returned,
  so within a step the scheduler is one stride short of its target.
- The *rewind point* is a saved state of the schedulers. They cannot step back, so one
  that is ahead of the run is reloaded from it, and advanced again.

In metadata and saved states, a step count has the key ``position``.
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
from zwerm._training.rounds import Round, RoundMetadata
from zwerm._training.scheduler_state import step_count

_SCHEDULED_KEYS = ("lr", "momentum", "betas")
"""What torch's schedulers set. A group's other numbers may be optimizer state."""

_SEARCH_AT = {8**power for power in range(12)}
"""After how many unexplained changes of the rate to search for a new scheduler. A
search is slow, and a script may set the rate itself at every step."""


class Schedule:
    """The step count and the schedulers of one rank."""

    def __init__(
        self, inner: torch.optim.Optimizer, model: Model, given: list[Any]
    ) -> None:
        self.steps = 0
        self._inner = inner
        self._model = model
        self._given: dict[str, Any] = {}
        self._found: WeakValueDictionary[str, Any] = WeakValueDictionary()
        for scheduler in given:
            self._given[self._new_key(scheduler)] = scheduler
        self._shared_steps = 0
        """The step count after the last round."""
        self._targets: dict[str, int] = {}
        """Each found scheduler's step count after the last round."""
        self._strides: dict[str, int] = {}
        self._last_moves: dict[str, int] = {}
        """How far the script advanced each found scheduler after the last step."""
        self._counts_after_step: dict[str, int] = {}
        """Each found scheduler's step count when the last step returned."""
        self._is_in_step = False
        self._has_stepped = False
        self._is_just_after_round = False
        """True from a round until the next step, which records the targets again."""
        self._has_searched = False
        self._rate_after_step: float | None = None
        self._unexplained_changes = 0
        """How often the script has changed the rate without a known scheduler."""
        if self._has_initial_rates():
            self._discover()
        self._rewind_point = self._capture()
        """Always at or before the targets."""

    @contextmanager
    def step(self) -> Iterator[None]:
        """Surrounds the optimizer's ``step()``, and measures the strides."""
        self.prepare()
        counts = self._step_counts()
        self._measure_strides(counts)
        if self._is_just_after_round:
            self._targets.update(counts)
        self._is_in_step = True
        self._is_just_after_round = False
        try:
            yield
        finally:
            self._is_in_step = False
            self._counts_after_step = self._step_counts()
            self._rate_after_step = self._rate()

    def prepare(self) -> None:
        """Finds the schedulers that the script has made since the optimizer.

        Before the first step, it also moves them to the run's step count.
        """
        if self._has_stepped:
            self._search_if_rate_changed()
            return
        self._has_searched = (
            bool(self._rewind_point["states"]) or self._has_initial_rates()
        )
        new_keys = self._discover() if self._has_searched else []
        has_state_to_load = any(key in self._rewind_point["states"] for key in new_keys)
        # As with weights, what the script has loaded counts only at the run's start.
        is_off_target = bool(self.steps) and any(
            self._targets.get(key, current) != current
            for key, current in self._step_counts().items()
        )
        if has_state_to_load or is_off_target:
            self._rewind_and_advance()
        self._has_stepped = True
        self._rewind_point = self._capture()

    def count_step(self) -> None:
        """Counts a step of the wrapped optimizer, and steps the given schedulers."""
        self._advance_to(self.steps + 1)

    def metadata_fields(self) -> dict[str, Any]:
        """Returns the schedule's fields of the round metadata."""
        entries: dict[str, Any] = {
            key: {"position": current, "stride": self._strides.get(key, 1)}
            for key, current in self._next_step_counts().items()
        }
        for key, scheduler in self._found.items():
            if takes_argument(scheduler.step):
                # This scheduler needs a metric to step, so the others copy its state.
                state = hyperparameters.read_scheduler(scheduler.state_dict())
                entries[key] = {"state": state, "settings": self._settings()}
        return {"position": self.steps, "schedulers": entries}

    def sync_to_round(self, committed: Round) -> None:
        """Moves the step count and all schedulers to the round's furthest member."""
        furthest = committed.furthest
        self._advance_to(furthest.position)
        self._shared_steps = self.steps
        self._adopt_targets(furthest)
        is_ahead_of_run = any(
            self._targets.get(key, current) < current
            for key, current in self._next_step_counts().items()
        )
        if is_ahead_of_run:
            self._rewind_and_advance()
        else:
            self._reach_targets()
        self._is_just_after_round = self._has_stepped
        if self._has_stepped and not self._has_searched:
            # A ReduceLROnPlateau leaves no trace in the groups. Search now, when no
            # other member is waiting.
            self._has_searched = True
            self._discover()
        if self._has_stepped:
            self._rewind_point = self._capture()

    def save(self, with_local: bool) -> dict[str, Any]:
        """Returns the state after the last round, or ``with_local`` the current one."""
        undiscovered = self._rewind_point["states"].keys() - self._schedulers().keys()
        # Before the first step, a loaded state may still be waiting for its scheduler.
        awaits_scheduler = bool(undiscovered) and not self._has_stepped
        if with_local and not awaits_scheduler:
            base = self._capture()
            steps = self.steps
            targets = self._next_step_counts()
        else:
            base = self._rewind_point
            targets = dict(self._targets)
            steps = self.steps if with_local else self._shared_steps
        states = dict(base["states"])
        given = next(iter(self._given), None)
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
        """Loads the state. The optimizer's groups must have been restored first."""
        self.steps = self._shared_steps = saved["position"]
        record = scheduler_state.copy(saved.get("schedule", {}))
        self._targets = record.pop("targets", {})
        self._strides = record.pop("strides", {}) | self._strides
        given = record.pop("given", next(iter(self._given), None))
        self._rewind_point = {**self._capture(), "states": {}, **record}
        if given and saved["scheduler"] is not None:
            self._rewind_point["states"][given] = scheduler_state.copy(
                saved["scheduler"]
            )
        self._is_just_after_round = False
        self._rewind_and_advance()

    def _schedulers(self) -> dict[str, Any]:
        return {**self._given, **self._found}

    def _step_counts(self) -> dict[str, int]:
        return {key: step_count(scheduler) for key, scheduler in self._found.items()}

    def _next_step_counts(self) -> dict[str, int]:
        """Returns where the found schedulers will be when the next step begins."""
        return {
            key: current + (self._strides.get(key, 1) if self._is_in_step else 0)
            for key, current in self._step_counts().items()
        }

    def _measure_strides(self, counts: dict[str, int]) -> None:
        """Notes how far the script has moved each found scheduler since last step."""
        for key, current in counts.items():
            if key in self._counts_after_step:
                # Take the smaller of the last two moves, since a scheduler that goes by
                # epochs moves only now and then.
                move = max(0, current - self._counts_after_step[key])
                self._strides[key] = min(move, self._last_moves.get(key, move))
                self._last_moves[key] = move

    def _adopt_targets(self, furthest: RoundMetadata) -> None:
        """Takes the targets from a member, or the state if a scheduler has no count."""
        self._targets = {}
        for key, entry in furthest.schedulers.items():
            if "position" in entry:
                self._targets[key] = entry["position"]
                self._strides.setdefault(key, entry["stride"])
            elif key in self._found and not furthest.left_out:
                own = self._found[key]
                own.load_state_dict({**own.state_dict(), **entry["state"]})
                self._apply_settings(entry["settings"])
                own._last_lr = [group["lr"] for group in own.optimizer.param_groups]

    def _advance_to(self, steps: int) -> None:
        for scheduler in self._given.values():
            _advance(scheduler, steps - self.steps)
        self.steps = max(self.steps, steps)

    def _reach_targets(self) -> None:
        """Advances the found schedulers that are behind the run."""
        for key, current in self._next_step_counts().items():
            missing = self._targets.get(key, current) - current
            if missing > 0 and not takes_argument(self._found[key].step):
                _advance(self._found[key], missing)
        self._counts_after_step = {}
        self._rate_after_step = None

    def _rewind_and_advance(self) -> None:
        """Reloads the schedulers from the rewind point, and advances them again."""
        base = self._rewind_point
        saved = {k: s for k, s in self._schedulers().items() if k in base["states"]}
        for key, scheduler in saved.items():
            sources = zip(
                self._group_order(scheduler), base["orders"][key], strict=False
            )
            own = scheduler.state_dict()
            state = base["states"][key]
            scheduler.load_state_dict(scheduler_state.merge(own, state, dict(sources)))
        if saved:
            self._apply_settings(base["settings"])
        for key in saved.keys() & self._given.keys():
            _advance(saved[key], self.steps - base["steps"])
        self._reach_targets()

    def _capture(self) -> dict[str, Any]:
        """Returns the schedulers' current state, as a rewind point."""
        schedulers = self._schedulers()
        states = {key: each.state_dict() for key, each in schedulers.items()}
        for key in states.keys() - self._given.keys():
            states[key] = scheduler_state.without_code(states[key])
        return {
            "steps": self.steps,
            "states": scheduler_state.copy(states),
            "orders": {
                key: self._group_order(each) for key, each in schedulers.items()
            },
            "settings": self._settings() if schedulers else [],
        }

    def _settings(self) -> list[dict[str, Any]]:
        """Returns the hyperparameters of each group that schedulers set."""
        numbers = map(hyperparameters.read, self._model.groups())
        return [
            {key: own[key] for key in _SCHEDULED_KEYS if key in own} for own in numbers
        ]

    def _apply_settings(self, settings: list[dict[str, Any]]) -> None:
        for group, numbers in zip(self._model.groups(), settings, strict=False):
            hyperparameters.write(group, numbers)

    def _has_initial_rates(self) -> bool:
        """Returns whether a scheduler has been made, which sets ``initial_lr``."""
        return any("initial_lr" in group for group in self._inner.param_groups)

    def _rate(self) -> float | None:
        """Returns the learning rate, unless reading it would wait for a GPU."""
        rate = self._inner.param_groups[0].get("lr")
        return rate if isinstance(rate, float) else None

    def _search_if_rate_changed(self) -> None:
        """Searches for a new scheduler if no known one has changed the rate."""
        if self._rate_after_step in (None, self._rate()):
            return
        are_counts_same = self._step_counts().items() <= self._counts_after_step.items()
        if are_counts_same:
            self._unexplained_changes += 1
            if self._unexplained_changes in _SEARCH_AT and self._discover():
                self._unexplained_changes = 0

    def _discover(self) -> list[str]:
        """Searches all objects for new schedulers, and returns their keys."""
        known = set(map(id, self._schedulers().values()))
        found = find_schedulers([self._inner, *parts_of(self._inner)])
        new = [scheduler for scheduler in found if id(scheduler) not in known]
        # Sort, so that two schedulers of one class get the same keys on every member.
        new.sort(key=lambda each: str(scheduler_state.without_code(each.state_dict())))
        keys = []
        for scheduler in new:
            keys.append(self._new_key(scheduler))
            self._found[keys[-1]] = scheduler
        return keys

    def _parameter_names(self, scheduler: Any) -> list[list[str]]:
        optimizer = getattr(scheduler, "optimizer", self._inner)
        return self._model.names_in(optimizer.param_groups)

    def _group_order(self, scheduler: Any) -> list[int]:
        """Returns the indices of the scheduler's groups, in the common order."""
        optimizer = getattr(scheduler, "optimizer", self._inner)
        if len(optimizer.param_groups) == 1:
            return [0]
        return self._model.group_order(self._parameter_names(scheduler))

    def _new_key(self, scheduler: Any) -> str:
        """Returns a name for the scheduler that is the same on every member."""
        names = [name for group in self._parameter_names(scheduler) for name in group]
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
