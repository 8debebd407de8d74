"""The joint fit: every unknown is a Gaussian process, and the readings are further rows."""
