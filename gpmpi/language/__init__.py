"""The expression language: text to SymPy to numbers."""
