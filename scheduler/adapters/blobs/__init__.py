"""Adapters' stored files. A blob is all the files of one adapter, under a key that is their hash."""
