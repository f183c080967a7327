"""What the live processes of release 46dd17f load after the package was upgraded beneath them.

Today's code never uses this package, nor the few names elsewhere that lead here. That release
imports some modules late and starts helpers by name, so these names still lead somewhere:

- Its `submit` and `wait` start `_jobs.runner.main`, which starts today's runner.
- Its supervisor imports `_claim.sizing` for a job with "auto". Today's runner then takes over.
- Its launcher imports `_parking.obstacles`, `_parking.room` and `_jobs.parking` for a job that is
  low or is parked by hand. Today's code then parks the job.
- Its launcher starts `_parking.tracer_main.main`, and its parked notebook `_gpu.relay.main`. Those
  are today's helpers, on the old channels.

In such a process, `gpusession.*` is the old code. Today's is loaded beside it under another name,
by `today.load`, so that neither ever calls a module of the other.
"""
