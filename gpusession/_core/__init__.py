"""Decisions as pure functions of a snapshot: no files, no driver, no clock."""
