"""`abreast doctor`: what this machine can do, what stops it, and the remedy."""
