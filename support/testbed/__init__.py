"""What the tests and the benchmarks share: a stand-in driver, and real processes to run on it."""
