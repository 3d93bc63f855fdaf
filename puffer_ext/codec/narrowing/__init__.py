"""Holding numbers in fewer bytes than their dtype has, where that loses no bit."""
