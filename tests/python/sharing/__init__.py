"""Tests of sharing: ``zwerm.Sharing``, graphs and the gossip mode."""
