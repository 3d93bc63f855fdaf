"""Stores whose bytes live on a device."""
