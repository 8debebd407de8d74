"""What ranks do together. The numerics elsewhere see only arrays."""
