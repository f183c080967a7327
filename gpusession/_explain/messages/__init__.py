"""What each message means, as weights for the causes that it can have.

The weights are judgements, not frequencies: 80 and over where a message names its cause, about 50
where it has several. Within a rule, the first phrase that is found is quoted as the evidence.
"""

from . import access, allocation, builds, context, drivers, maths, programs
from .rule import Rule

__all__ = ["CONTEXT", "FAILURES", "Rule"]

FAILURES = (
    *allocation.RULES,
    *maths.RULES,
    *builds.RULES,
    *drivers.RULES,
    *access.RULES,
    *programs.RULES,
)
CONTEXT = context.RULES
