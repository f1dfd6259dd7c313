"""Recipes: their keys, their files, and the lengths and rates that they describe."""
