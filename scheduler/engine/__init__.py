"""Drives the replicas: routes requests to their planners, and results back to the streams."""
