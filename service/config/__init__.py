"""The configuration, label files and the home folder."""
