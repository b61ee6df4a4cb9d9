"""The parts of ``zwerm.Optimizer``.

All ranks of a machine run ``replica`` and ``modes`` in step. The first alone has a
``speaker``, which decides when a round is due, and talks to the agent.
"""
