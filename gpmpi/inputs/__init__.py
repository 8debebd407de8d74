"""What the user gives: the keys of a problem, and its files."""
