"""The trainer behind `longstride train`. It needs the `train` extra.

`main.train` runs a recipe that `recipe.file.load_recipe` has read; `loop` is the place to start reading.
"""
