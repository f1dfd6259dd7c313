"""The stage for matrices: where their directions lie, which rank works on each, and its replay from a CUDA graph."""
