"""`Executor`, whose tasks each run in a fresh process under a lease of their own."""
