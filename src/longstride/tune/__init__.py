"""`longstride sweep` and `longstride advise`: many runs of a recipe, and what they say about its settings."""
