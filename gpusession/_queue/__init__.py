"""The job queue: `submit`, the runner and its supervisors, `wait` and `cancel`."""
