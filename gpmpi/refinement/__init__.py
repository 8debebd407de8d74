"""Placing the points where they are needed, until the error is within a tolerance."""
