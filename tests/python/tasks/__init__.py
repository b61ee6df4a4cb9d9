"""Tests of hosts, tasks, and what agents see inside trainers."""
