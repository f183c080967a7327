"""The job layer, which starts, watches and ends other processes."""
