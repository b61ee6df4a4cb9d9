"""Tests of averaging: ``zwerm.Averager`` and the all-reduce."""
