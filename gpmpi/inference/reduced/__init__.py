"""The reduced fit: a search for what is sought alone, around a forward solver."""
