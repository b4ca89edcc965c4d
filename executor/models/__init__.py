"""Each model is an embedding, a range of layers and a head, composed from `executor.layers`."""
