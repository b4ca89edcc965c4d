"""The model on its device: one class for each part that `lorakeet.models` describes."""
