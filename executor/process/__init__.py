"""An executor's process: how it starts, joins a replica, loads its share of the model, and ends."""
