"""Points across ranks: partition, max-min ordering and neighbour search."""
