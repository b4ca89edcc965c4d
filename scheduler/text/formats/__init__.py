"""Builds the base model's tokenizer, with one module for each kind of file that can hold it."""
