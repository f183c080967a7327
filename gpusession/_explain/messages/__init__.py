"""What each message means, as weights for the causes that it can have.

The weights are judgements, not frequencies: 80 and over where a message names its cause, about 50
where it has several. Within a rule, the first phrase that is found is quoted as the evidence.
The errors that NVIDIA's libraries return are in `tables`. A rule repeats one only where the words
around it change its meaning.
"""

from . import (
    access,
    allocation,
    builds,
    context,
    drivers,
    general,
    harmless,
    installation,
    machine,
    maths,
    programs,
    shared_memory,
    toolkit,
    vague,
)
from .rule import Rule

__all__ = ["CONTEXT", "FAILURES", "HARMLESS", "Rule"]

FAILURES = (
    *allocation.RULES,
    *maths.RULES,
    *builds.RULES,
    *installation.RULES,
    *drivers.RULES,
    *machine.RULES,
    *access.RULES,
    *shared_memory.RULES,
    *programs.RULES,
    *toolkit.RULES,
    *general.RULES,
    *vague.RULES,
)
CONTEXT = context.RULES
HARMLESS = harmless.PHRASES
