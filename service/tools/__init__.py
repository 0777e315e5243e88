"""What the commands other than `serve` do. The server imports none of it."""
