"""What a launcher or scheduler has already decided for this process."""
