"""Only release 46dd17f imports this, after an upgrade. See `gpusession._jobs`."""

from .._jobs.parking import Room as Room
