"""Which tensors are there, under which names and in which shapes."""
