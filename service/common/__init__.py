"""Small things that the server and the tools share."""
