"""Readers of the hardware."""
