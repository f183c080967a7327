"""The user's own jobs, logs and history. See docs/store.md."""
