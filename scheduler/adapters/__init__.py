"""Adapters by name, from their folders to shared memory."""
