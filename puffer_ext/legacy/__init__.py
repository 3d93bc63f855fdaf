"""Readers of what earlier releases stored. Nothing here writes those formats."""
