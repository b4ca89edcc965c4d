"""Base models on disk: finding one, reading its config into a spec, and reading its tensors in any format."""
