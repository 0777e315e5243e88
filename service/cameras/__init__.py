"""Cameras in, events out: sources, pacing, tracking and publishing."""
