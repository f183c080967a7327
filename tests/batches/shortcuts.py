"""Short ways to drive the commands of a lab."""

from testbed.lab import eventually


def output(lab, *words, code=0, **options):
    done = lab.command(*words, **options)
    assert done.returncode == code, done.stderr
    return done.stdout


def said(lab, *words, code=0, **options):
    done = lab.command(*words, **options)
    assert done.returncode == code, done.stderr
    return done.stderr


def ids(lab, *words):
    return [int(word) for word in output(lab, *words).split()]


def lines(lab, *commands, options=(), **settings):
    return lab.submit(*options, "--file", "-", stdin="\n".join(commands), **settings)


def counted(lab, count, *options):
    """Submits jobs that each add their id to `starts`."""
    return lines(lab, *["echo $GPUSESSION_JOB_ID >> starts"] * count, options=options)


def starts(lab):
    path = lab.folder / "starts"
    return [int(id) for id in path.read_text().split()] if path.exists() else []


def until(gate):
    return f"until [ -e {gate} ]; do sleep 0.05; done"


def column(lab, key, *choice):
    return [job[key] for job in lab.history(*choice)]


def wait_for_state(lab, id, state):
    eventually(lambda: lab.states()[id] == state)


def wait_in_line(lab, *expected):
    """Returns once exactly these jobs stand in the machine's line."""
    eventually(lambda: [waiter["job"] for waiter in lab.status()["queue"]] == list(expected))
