"""`longstride sweep` and `longstride advise`, which train a recipe many times. They share `longstride._search`."""
