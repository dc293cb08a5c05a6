"""How much GPU memory a model needs, and how much a server can use."""
