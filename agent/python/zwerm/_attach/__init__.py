"""``zwerm.attach``: makes a trainer of transformers, TRL or Lightning a run's member.

A library is imported only once a trainer of that library is given.

Start at ``attach``. In this package a *trainer* is that library's ``Trainer`` object.
``huggingface`` and ``lightning`` hook into one, ``member`` joins the run for it, and
``loaders`` and ``sharding`` divide its data.
"""

from datetime import timedelta
from typing import Any

from zwerm import _arguments
from zwerm._attach import arguments
from zwerm._attach.attachment import Attachment
from zwerm._attach.member import TrainerMember
from zwerm.errors import InvalidArgument

_LIGHTNING = ("lightning.pytorch", "pytorch_lightning")


def attach(
    trainer: Any,
    run: str | None = None,
    mode: str = "gradients",
    sync_every: int | str | timedelta | None = None,
    *,
    distinct_data: bool = True,
    **options: Any,
) -> Attachment:
    """Makes ``trainer`` train together with the other members of ``run``.

    Call it before ``train()`` or ``fit()``. The trainer joins the run when that begins,
    counts the run's steps as its own, and leaves when it ends.

    With ``distinct_data`` the members divide the training data among them. Turn it off
    if each machine has data of its own. The other arguments are those of ``Optimizer``,
    except for what the trainer has: the model, the scheduler, clipping and batch size.
    """
    run = _arguments.run_name(run)
    options = {"run": run, "mode": mode, "sync_every": sync_every, **options}
    arguments.check(options, distinct_data)
    modules = [kind.__module__ for kind in type(trainer).__mro__]
    packages = [name for name in _LIGHTNING if f"{name}.trainer.trainer" in modules]
    member = TrainerMember(options, distinct_data)
    if "transformers.trainer" in modules:
        from zwerm._attach import huggingface

        huggingface.install(trainer, member)
    elif packages:
        from zwerm._attach import lightning

        lightning.install(trainer, member, packages[0])
    else:
        raise InvalidArgument(
            "attach takes a Trainer of transformers, TRL or Lightning, "
            f"not a {type(trainer).__name__}",
            "in a loop of your own, wrap the optimizer with zwerm.Optimizer",
        )
    return Attachment(member)
