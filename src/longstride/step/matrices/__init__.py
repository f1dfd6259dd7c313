"""The middle stage that orthogonalises matrices: where their directions lie, who works on each, and how."""
