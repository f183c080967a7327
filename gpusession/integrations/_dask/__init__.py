"""What is behind `gpusession.integrations.dask.Cluster`.

    the client's process                   each host

    scheduler, keeper  <--- TLS ---------------------------------------+
    Pool ---> Host ------- ssh ---> agent ---> launcher* ---> worker* -+

`Pool` decides how many workers to ask for, and when they leave. A host's agent starts a launcher
for each. That waits in the host's line like any job, and runs the worker once it has the lease.
Every process on a host ends when the one that started it goes away.
"""
