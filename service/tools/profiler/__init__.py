"""`abreast profile`: measures how the models slow each other."""
