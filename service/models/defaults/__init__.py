"""The models served when the user names none."""
