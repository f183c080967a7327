"""The administrator's policy file."""

import sys

from .._core.house_rules import names_card
from .._gpu.machine import Machine
from .._policy.report import lines, report as report_on
from .report import Report


def examine(report: Report, machine: Machine) -> None:
    file = machine.policy_file()
    if file is None:
        return
    if file.policy is None:
        report.add("house_rules", file.problem or "", "Mend the file.", error=True)
        return
    rules = lines(report_on(file, machine.glance(machine.uuids)[0]))
    report.facts.append(f"house rules {file.path}: {' '.join(rules) or 'none is in force'}")
    users = [*file.policy.limits]
    for reservation in file.policy.reservations:
        users += reservation.users
        for gpu in reservation.gpus:
            if not any(names_card(gpu, card) for card in machine.cards):
                evidence = f"{file.path} reserves GPU {gpu}, which is not seen here."
                report.add("house_rules", evidence, "Compare it with `nvidia-smi -L`.", error=False)
    for user in users:
        if not _has_account(user):
            evidence = f"{file.path} names the user {user!r}, who has no account here."
            report.add("house_rules", evidence, "Use the name that `id -un` prints.", error=False)


def _has_account(user: str) -> bool:
    if sys.platform == "win32":
        return True
    import pwd

    try:
        pwd.getpwnam(user)
    except KeyError:
        return False
    return True
