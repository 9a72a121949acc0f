"""The implementers of the model protocol: our own stacks, users' functions, and ensembles of either."""
