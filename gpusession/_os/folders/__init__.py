"""The shared folder, as each kind of operating system lets us use it."""
