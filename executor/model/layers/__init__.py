"""The class that runs each part of `lorakeet.models.parts`. Kernels apply each token's adapter as they go."""
