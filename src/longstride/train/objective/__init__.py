"""What a run minimises: the loss that the model's own library would compute on the whole global batch.

A loss is a (sum, weight) pair, so that micro-batches and ranks add up to the whole batch's mean. A loss that couples
examples has no such pairs, and is computed on the gathered outputs of the whole batch. `dry_run` finds out which
kind a recipe has, by running the model on a few examples. `task` is the place to start reading.
"""
