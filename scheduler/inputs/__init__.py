"""From a prompt of any kind to the tokens, image tiles and embeddings that the planner runs."""
