"""The steps of a claim, and the one owner of this process's state."""
