"""What ``Sharing`` and the optimizer's gossip mode are made of."""
