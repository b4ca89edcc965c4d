"""A model as data: its parts, their modules, and how executors divide them. Nothing here holds a weight."""
