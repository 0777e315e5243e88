"""Which models there are, where they run and what is known of their cost."""
