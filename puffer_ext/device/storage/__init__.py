"""Rings whose bytes live on a device."""
