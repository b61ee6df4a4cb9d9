"""Tests of what all services rely on: nodes, networks, limits and stored state."""
