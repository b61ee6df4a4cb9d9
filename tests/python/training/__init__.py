"""Tests of training: ``zwerm.Optimizer``, checkpoints and the built-in trainer."""
