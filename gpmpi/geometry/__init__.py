"""Domains, and the points that are spread over them."""
