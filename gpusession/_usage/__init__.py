"""Who has used which GPU: the monitor, its file, and the report, metrics and page made from it."""
