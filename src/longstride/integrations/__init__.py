"""All that we know of the private names of other training stacks."""
