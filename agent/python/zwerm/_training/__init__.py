"""The internals of ``zwerm.Optimizer``.

The ranks of a process group are one member of a run. All ranks run the same loop in
lockstep. The first is the leader: only it talks to the agent, and holds host copies.

- ``allreduce_loop`` and ``gossip_loop`` drive a member's steps and rounds.
- ``modes`` has the arithmetic of each mode, and ``replica`` the state that is shared.
- ``leader`` decides when a round is due, and ``session`` talks to the agent.
- ``catching_up``, ``checkpoints`` and ``closing`` join, save and leave a run.

Start at ``AllReduceLoop.step``. Here a *rank* is a process of ``torch.distributed``,
and ``inner`` is the torch optimizer that the user wrapped. ``docs/glossary.md`` has the
other terms.
"""
