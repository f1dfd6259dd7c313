"""Saving a run and going on from it, at any world size and under any strategy.

Format 1 is one `torch.save` file that rank 0 writes. It appears in one rename, loads with `weights_only=True`, and
needs no file system that the nodes share. Format 2 is the same file with placeholders for the sharded tensors, which
the ranks have first written to a folder beside it. Format 3 is either of these, with placeholders for the frozen
weights, which an earlier save has written to a file beside it. In every format, a checkpoint exists once its own file
exists.

`contents` is the only module that knows a checkpoint's keys, apart from `migrations`.
"""
