"""gpusession with other ways of starting work."""
