"""The launcher behind `gpusession run`."""
