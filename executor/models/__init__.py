"""The models, composed from `executor.layers`."""
