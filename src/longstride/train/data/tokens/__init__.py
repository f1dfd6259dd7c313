"""Data for next-token training: files of tokens, and the sequences that are cut from them."""
