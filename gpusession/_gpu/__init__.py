"""The GPUs, real or simulated, and the services of their driver."""
