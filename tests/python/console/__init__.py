"""Tests of the console: its commands, findings and terminal UI."""
