"""One attempt of a job: starting its process under a lease, watching it, and ending it."""
