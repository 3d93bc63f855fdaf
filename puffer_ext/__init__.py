"""Lossless compression of reinforcement-learning experience.

No framework is imported here: importing pufferlib has side effects that SB3 users must not get.
"""

__version__ = "0.1.0"
