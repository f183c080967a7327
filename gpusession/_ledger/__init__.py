"""The folder that all users share, and its format. See docs/ledger.md."""
