"""Vectorized envs whose workers can neither hang nor outlive their parent."""
