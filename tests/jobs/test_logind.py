"""Reading systemd's settings for what happens at logout."""

import pytest

from gpusession._os import logind

YES, NO = "KillUserProcesses=yes", "KillUserProcesses=no"
ETC, RUN, USR = "etc/systemd/logind.conf", "run/systemd/logind.conf", "usr/lib/systemd/logind.conf"


@pytest.mark.parametrize(
    ("files", "kills"),
    [
        ({}, False),
        ({ETC: YES}, True),
        ({USR: YES}, True),
        ({f"{RUN}.d/a.conf": YES}, True),
        ({ETC: f"#{YES}", USR: YES}, False),
        ({ETC: NO, f"{USR}.d/a.conf": YES}, True),
        ({f"{ETC}.d/a.conf": "", f"{USR}.d/a.conf": YES}, False),
        ({f"{ETC}.d/a.conf": NO, f"{USR}.d/b.conf": YES}, True),
        ({ETC: f"{YES}\nKillExcludeUsers=root me"}, False),
        ({ETC: f"{YES}\nKillOnlyUsers=guest"}, False),
        ({ETC: f"{NO}\nKillOnlyUsers=guest me"}, True),
    ],
)
def test_files_override_each_other_as_they_do_for_systemd(tmp_path, files, kills):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"[Login]\n{text}\n")
    assert logind.kills_processes_of("me", tmp_path) is kills
