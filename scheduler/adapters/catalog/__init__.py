"""The registered names, and the versions that each one has."""
