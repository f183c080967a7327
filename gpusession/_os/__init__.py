"""Threads, descriptors and files, with all that differs between operating systems."""
