"""One step: applies a plan, runs the model over its chunks, and samples."""
