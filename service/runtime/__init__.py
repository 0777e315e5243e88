"""A request from admission to its result, whoever sent it."""
