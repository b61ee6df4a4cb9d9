"""Tests of ``zwerm.attach`` with transformers, TRL and Lightning."""
