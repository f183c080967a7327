"""Only release 46dd17f imports this, after an upgrade. See `gpusession._jobs`."""

from .._jobs import today


def Sizer(*arguments: object) -> None:
    today.hand_the_queue_over()
