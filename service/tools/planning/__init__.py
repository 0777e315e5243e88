"""How many cameras a board holds, from its configuration and its profile."""
