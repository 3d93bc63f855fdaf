"""Calm data that is sampled: each env's frames as chunks of delta records."""
