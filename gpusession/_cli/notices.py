"""What the commands add on stderr about jobs that will not go on by themselves."""

from .. import _attention
from .._caps import console
from .._store.database import Store


def say_notices(store: Store) -> bool:
    """Says what needs a person, and returns whether anything does."""
    notices = _attention.notices(store)
    for notice in notices:
        console.say(notice)
    return bool(notices)
