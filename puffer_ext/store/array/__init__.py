"""The array surface over a store: what an index names, and NumPy's side of the interface."""
