"""From an image file or a raw frame to a model's input."""
