"""A module for each task: how it is recognised, post-processed and described."""
