"""The ways to make a job. Each runs the same code, as a user would write it for that way."""

import os
import shlex
import signal
import subprocess
import sys
import textwrap

from testbed.lab import eventually

from .store import read_jobs

SCRIPT = """\
import os, pathlib, sys, time
from testbed.capped import need

def work():
    with open("starts", "a") as starts:
        print(os.getpid(), file=starts)
{code}

{main}
"""


class Door:
    """One job, which is the only one that its lab records from now on."""

    #: As on a terminal, the output is no file that a launcher could read back.
    prefix = ("bash", "-c", 'exec "$@" > >(trap "" INT; exec cat) 2>&1', "bash")

    def __init__(self, lab):
        self.lab = lab
        self._earlier_jobs = read_jobs(lab).keys()
        self._output = lab.folder / "output"
        self._foreground = None

    def start(self, code, options):
        """Makes a job of *code*. The *options* have the names of `Executor`'s arguments."""
        raise NotImplementedError

    def jobs(self):
        return [job for id, job in read_jobs(self.lab).items() if id not in self._earlier_jobs]

    def job_in(self, *states):
        """Waits until the job is in one of these states, and returns its row."""
        [job] = eventually(lambda: [job for job in self.jobs() if job.state in states])
        return job

    def starts(self):
        """Returns how many times the code has begun, by its own count."""
        path = self.lab.folder / "starts"
        return len(path.read_text().split()) if path.exists() else 0

    def output(self):
        return self._output.read_text()

    def press_ctrl_c(self):
        os.killpg(self._foreground.pid, signal.SIGINT)

    def exit_code(self):
        """Waits for the program that the user has started, and returns its exit code."""
        return self._foreground.wait(60)

    def close(self):
        if self._foreground:
            self._foreground.kill()
            self._foreground.wait()

    def _write_script(self, code, main):
        script = SCRIPT.format(code=textwrap.indent(code, "    "), main=main)
        (self.lab.folder / "job.py").write_text(script)
        return [sys.executable, "job.py"]

    def _launch(self, *argv):
        with open(self._output, "w") as output:
            self._foreground = subprocess.Popen(
                [*self.prefix, *argv],
                env=self.lab.env,
                cwd=self.lab.folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    def _launch_command(self, name, options, *arguments):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
        self._launch(sys.executable, "-m", "gpusession", name, *flags, *arguments)


class Run(Door):
    def start(self, code, options):
        self._launch_command("run", options, "--", *self._write_script(code, "work()"))


class RunWithLog(Run):
    """Its output is redirected to a file."""

    prefix = ()


class Submit(Door):
    def start(self, code, options):
        self._launch_command("submit", options, "--", *self._write_script(code, "work()"))


class Pipeline(Door):
    """A line of a jobs file, whose last command succeeds whatever the job does."""

    def start(self, code, options):
        command = shlex.join(self._write_script(code, "work()"))
        (self.lab.folder / "jobs.txt").write_text(f"{command} 2>&1 | tee log\n")
        self._launch_command("submit", options, "--file", "jobs.txt")


class PythonDoor(Door):
    main: str

    def start(self, code, options):
        main = "import gpusession\n" + self.main.format(options=options)
        self._launch(*self._write_script(code, main))


class Task(PythonDoor):
    main = "with gpusession.Executor(**{options}) as pool:\n    pool.submit(work).result()"


class Block(PythonDoor):
    main = "with gpusession.acquire(**{options}):\n    work()"


class Session(PythonDoor):
    """The session lasts until the script ends."""

    main = "gpusession.acquire(**{options})\nwork()"
