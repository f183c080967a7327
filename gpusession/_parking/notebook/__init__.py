"""Parking the session of a notebook while nobody uses it."""
