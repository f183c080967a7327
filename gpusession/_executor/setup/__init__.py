"""What a script has set up in its process, carried to tasks that never run the top of it."""
