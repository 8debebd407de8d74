"""The gpmpi command."""
