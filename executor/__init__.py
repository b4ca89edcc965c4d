"""The executor process: runs the plans that the scheduler sends. Internal."""
