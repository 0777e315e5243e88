"""`abreast eval`: a model's accuracy on a device."""
