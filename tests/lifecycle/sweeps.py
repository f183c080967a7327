"""What may be submitted in an evening, and how each job ends if nobody interferes."""

import shlex
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

OUT_OF_MEMORY = "testbed.capped.OutOfMemoryError"


class Work(NamedTuple):
    """A line of a jobs file."""

    line: str
    state: str
    exit: int | None
    #: How its `error` begins. None is no error.
    error: str | None = None


class Sweep(NamedTuple):
    """One `submit`. Its options are by their flags."""

    works: Sequence[Work]
    options: Mapping[str, object]


def _python(code):
    return shlex.join([sys.executable, "-c", code])


def train(gibibytes, seconds=0.2):
    return Work(
        _python(f"from testbed.capped import need; need({gibibytes}, {seconds})"), "done", 0
    )


def too_large(gibibytes):
    return Work(train(gibibytes).line, "failed", 1, OUT_OF_MEMORY)


def behind_tee(work):
    return work._replace(line=f"{work.line} 2>&1 | tee /dev/null")


SUCCESS = Work("sleep 0.1", "done", 0)
EXIT_3 = Work("(echo no data; exit 3)", "failed", 3, "no data")
CRASH = Work(_python("raise ValueError('NaN')"), "failed", 1, "ValueError: NaN")
BROKEN_PIPE = Work("yes | head -n 1", "done", 0)
#: It is finite, since a time limit ends with the supervisor that keeps it.
TOO_SLOW = Work("sleep 20", "timeout", 124)
#: It ends only because the evening does not end before it is cancelled.
ENDLESS = Work("sleep 600", "cancelled", None)


def rising_sizes(random, ids):
    """The small jobs teach "auto" a size that is too small for the last ones."""
    sizes = [random.uniform(1, 2), random.uniform(6, 7), random.uniform(7, 9)]
    works = [train(round(size, 1)) for size in sizes]
    piped = random.randrange(1, len(works))
    works[piped] = behind_tee(works[piped])
    return Sweep(works, {"--mem": "auto"})


def last_sweep(random, ids):
    """Its last job runs out of memory when nothing else is queued that could keep the runner."""
    large = train(random.randint(5, 9))
    works = [train(1), random.choice([large, behind_tee(large)])]
    return Sweep(works, {"--mem": "auto", "--priority": "low", "--max-running": 1})


def beyond_every_gpu(random, ids):
    works = [
        train(random.choice([1, 5])),
        random.choice([too_large(50), behind_tee(too_large(50))]),
    ]
    return Sweep(works, {"--mem": "auto", "--priority": random.choice(["normal", "low"])})


def low_priority(random, ids):
    """Each is large and long enough to be in the way of a later sweep."""
    works = [train(1, round(random.uniform(1, 3), 1)) for _ in range(2)]
    return Sweep(works, {"--mem": random.choice(["14G", "20G"]), "--priority": "low"})


def until_the_colleague_has_left(random, ids):
    code = "import os; from testbed.capped import need\nwhile not os.path.exists('left'): need(1)"
    work = Work(_python(f"exec({code!r})"), "done", 0)
    return Sweep([work], {"--mem": "20G", "--priority": "low"})


def mixed_results(random, ids):
    failures = random.sample([EXIT_3, CRASH, too_large(15)], 2)
    works = [SUCCESS, BROKEN_PIPE, failures[0], behind_tee(failures[1])]
    random.shuffle(works)
    options = {"--mem": random.choice(["3G", "8G", "14G"]), "--max-running": random.randint(1, 3)}
    return Sweep(works, options)


def time_limited(random, ids):
    works = random.sample([TOO_SLOW, SUCCESS], 2)
    return Sweep(works, {"--mem": random.choice(["2G", "12G"]), "--max-time": 3})


def dependants(random, ids):
    """They may follow jobs that succeed, fail, are cancelled, or themselves follow others."""
    after = random.sample(ids[-6:], min(len(ids), random.randint(1, 2)))
    return Sweep([SUCCESS, random.choice([SUCCESS, EXIT_3])], {"--mem": "4G", "--after": after})


def endless(random, ids):
    return Sweep([ENDLESS], {"--mem": random.choice(["2G", "20G"])})


#: Each makes a sweep from a source of random numbers and the ids of the jobs so far.
KINDS = [
    rising_sizes,
    beyond_every_gpu,
    low_priority,
    mixed_results,
    time_limited,
    dependants,
    endless,
]
