"""Pictures of points and results, drawn on rank 0 from a sample of bounded size."""
