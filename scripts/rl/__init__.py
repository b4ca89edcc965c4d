"""Reinforcement learning against a Lorakeet server."""
