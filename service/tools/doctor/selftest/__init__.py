"""`abreast doctor --selftest`: the acceptance test on a board."""
