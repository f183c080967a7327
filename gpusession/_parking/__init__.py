"""Moving a lease's GPU memory to the host's, and back. See docs/parking.md."""
