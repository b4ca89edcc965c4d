"""From prompts to token ids, and from sampled ids back to text."""
