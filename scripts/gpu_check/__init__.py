"""Checks, times and tunes the GPU path on random weights, with no network. `make gpu-check` runs it."""
