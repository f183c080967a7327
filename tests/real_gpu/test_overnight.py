"""A sweep that is left alone is explained by one screen of its history."""

import os
import pty
import signal
import subprocess
import sys

from testbed.lab import eventually

TRAIN = """
import sys, time, torch
width = int(sys.argv[2])
model = torch.nn.Linear(1024, width).cuda()
optimizer, end = torch.optim.Adam(model.parameters()), time.monotonic() + 3
while time.monotonic() < end:
    optimizer.zero_grad()
    model(torch.randn(4096, 1024, device="cuda")).square().mean().backward()
    optimizer.step()
"""


def test_twelve_jobs_from_a_terminal_that_is_then_closed(lab):
    (lab.folder / "train.py").write_text(TRAIN)
    widths = [1024 * n for n in (1, 2, 4, 8, 12, 16, 24, 32, 48, 64, 96, 512)]
    (lab.folder / "jobs.txt").write_text("".join(f"python train.py --width {w}\n" for w in widths))
    lab.env["PATH"] = f"{os.path.dirname(sys.executable)}:{lab.env['PATH']}"
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    script = "python -m gpusession submit --mem 11G --file jobs.txt; sleep 600"
    with subprocess.Popen(
        ["setsid", "--ctty", "bash", "-c", script], env=lab.env, cwd=lab.folder, **streams
    ):
        os.close(terminal)
        eventually(lab.leases)
        os.close(screen)
    victim = eventually(lambda: [lease for lease in lab.leases()[2:3] if lease["used"]], within=60)
    os.kill(victim[0]["pid"], signal.SIGKILL)
    assert lab.command("wait").returncode == 1
    print(lab.command("history").stdout)
    failed = lab.history("--failed")
    assert [(job["signal"], job["cause"]) for job in failed] == [
        (9, None),
        (None, "own_out_of_memory"),
    ]
    assert [job["state"] for job in lab.history()].count("done") == 10
    assert all(job["peak"] for job in lab.history())


def test_the_readmes_recipe_ends_with_every_job_done_and_nobody_there(lab):
    """The last jobs need more than their predecessors have taught, so they must be retried."""
    (lab.folder / "train.py").write_text(TRAIN)
    widths = [1024 * n for n in (4, 8, 16, 32, 128, 192)]
    lines = [f"python train.py --width {w} 2>&1 | tee {w}.log\n" for w in widths]
    (lab.folder / "jobs.txt").write_text("".join(lines))
    lab.env["PATH"] = f"{os.path.dirname(sys.executable)}:{lab.env['PATH']}"
    lab.submit("--mem", "auto", "--file", "jobs.txt", cwd=lab.folder)
    eventually(lambda: not lab.detached(), within=200)
    assert list(lab.states().values()) == ["done"] * len(widths)
    print(lab.command("history").stdout)
    assert lab.history()[-1]["attempts"] > 1
