"""Finds a base model's files, and reads its config and its tensors from each checkpoint format."""
