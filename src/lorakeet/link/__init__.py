"""What crosses between the two processes. This file imports nothing, so that policy stays light."""
