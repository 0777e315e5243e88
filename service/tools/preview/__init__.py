"""Runs a model on a few of the user's pictures, draws what it finds, and tries other ways to read it."""
