"""Warm starts: workers that are forked from a process which has done their imports already."""
