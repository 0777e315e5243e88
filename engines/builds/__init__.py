"""From a model file to a stored build, and from a build to an open engine."""
