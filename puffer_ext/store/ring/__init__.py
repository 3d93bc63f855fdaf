"""Observations by row and env, each frame held once: replays, SB3 rollouts and recordings."""
