"""The internals of ``Sharing`` and of the optimizer's gossip mode.

``session`` talks to the agent, which answers with an ``instruction``. ``buffer_pool``
is the shared memory.
"""
