"""A model's arrays on the mesh, and what can be done with them. It has no data and no folder."""
