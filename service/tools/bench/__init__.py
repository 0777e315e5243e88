"""`abreast bench`: load for a running server."""
