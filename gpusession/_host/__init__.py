"""One gateway for each thing outside the process."""
