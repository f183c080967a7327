"""What a child process runs at start-up. The folder is put on ``PYTHONPATH`` as it is."""
