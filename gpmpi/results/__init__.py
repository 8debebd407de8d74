"""A solution, and the files that are made of it."""
