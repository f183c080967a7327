"""The user's own jobs, logs and history, and all the SQL. See docs/store.md."""
