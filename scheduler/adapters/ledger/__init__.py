"""Commits the changes to stored names. Each changes the catalog first, and then makes the names in memory agree."""
