"""Time stepping: each implicit stage is a spatial solve with the same factor."""
