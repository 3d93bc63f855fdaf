"""Searching for settings, one trial a process."""
