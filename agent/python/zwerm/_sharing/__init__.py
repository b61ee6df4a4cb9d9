"""The internals of ``Sharing`` and of the optimizer's gossip mode."""
