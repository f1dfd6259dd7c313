"""Text and token data sets, for next-token and for masked-token training.

There is one pipeline, which `data_sets` puts together:

1. `corpus` finds the files.
2. `formats` opens other people's token files. For text, `cache` makes a token file out of `pieces`, in which
   `documents` has tokenised text files and the `rows` of tables.
3. `splits` cuts the tokens into `windows`, and joins the windows of several sources in a `mixture`.
4. `sequences` makes next-token examples of either. For BERT's objective, `masked` hides some tokens instead.
"""
