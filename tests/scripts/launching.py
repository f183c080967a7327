"""Runs a program of `programs` in each way, with no more change than its author would make.

Each program has a line that prints ``train(0.1)``. Only that line is replaced.
"""

import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from testbed.lab import Lab

from .observing import Output, files_in, output_of

PROGRAMS = Path(__file__).parent / "programs"
_CALL = re.compile(r'^( *)print\("result", train\(0\.1\)\)$', re.MULTILINE)
_FRAMEWORKS = "torch", "lightning", "transformers", "keras", "jax", "optax", "numpy", "tqdm"
_SETTINGS = {
    "GPUSESSION_SIMULATE": "2x24GiB",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "2",
    "OMP_WAIT_POLICY": "passive",  # Threads that spin would slow the tests beside them.
}

_IN_EXECUTOR = """
import gpusession
with gpusession.Executor(mem="4G", preload={preload}) as pool:
    print("result", pool.submit(train, 0.1).result())
"""
_IN_OPTUNA = """
import optuna
from gpusession.integrations.optuna import optimize
optuna.logging.set_verbosity(optuna.logging.WARNING)
study = optuna.create_study()
optimize(study, lambda trial: train(trial.suggest_float("rate", 0.1, 0.1)), 1, mem="4G")
print("result", study.best_value)
"""
_IN_HYDRA = """
import hydra, logging
logging.getLogger("gpusession.integrations.hydra").setLevel(logging.WARNING)
hydra.main(version_base=None)(lambda config: print("result", train(config.rate)))()
"""
#: Hydra's own logs and files are turned off here. `hydra_app.py` is the program that has them.
_QUIET_HYDRA = (
    *("--multirun", "hydra/launcher=gpusession", "hydra.launcher.mem=4G", "+rate=0.1"),
    *("hydra/job_logging=none", "hydra/hydra_logging=none", "hydra.output_subdir=null"),
    "hydra.sweep.dir=../sweep",
)


class Observation(NamedTuple):
    stdout: Output
    stderr: Output
    files: dict[str, list[str] | None]


class Program:
    """A copy of a program, in a folder and on a simulated machine of its own."""

    def __init__(self, name, lab):
        self._lab, self._folder = lab, lab.folder / "work"
        shutil.copytree(PROGRAMS, self._folder)
        self._script = self._folder / f"{name}.py"

    def alone(self, *arguments):
        return self._observe(*self._python(self._script, *arguments))

    def run(self):
        return self._observe(*self._gpusession("run", *self._job))

    def submit(self):
        """Both of its streams are in one log, which stands for stdout."""
        id = self._gpusession("submit", *self._job)[0].strip()
        self._gpusession("wait", id)
        return self._observe(self._gpusession("logs", id)[0], "")

    def cold_executor(self):
        self._replace_call(_IN_EXECUTOR.format(preload=None))
        return self.alone()

    def warm_executor(self):
        source = self._script.read_text()
        used = [name for name in _FRAMEWORKS if re.search(rf"\b(import|from) {name}\b", source)]
        self._replace_call(_IN_EXECUTOR.format(preload=used or ["json"]))
        return self.alone()

    def optuna(self):
        self._replace_call(_IN_OPTUNA)
        return self.alone()

    def hydra(self):
        self._replace_call(_IN_HYDRA)
        return self.alone(*_QUIET_HYDRA)

    def job_states(self):
        return list(self._lab.states().values())

    @property
    def _job(self):
        return "--mem", "4G", "--", sys.executable, self._script

    def _replace_call(self, code):
        """The new code stands on one line, so that the lines after it keep their numbers."""
        line = f"exec({code!r})"
        source, count = _CALL.subn(lambda call: call[1] + line, self._script.read_text())
        assert count == 1
        self._script.write_text(source)

    def _gpusession(self, *arguments):
        return self._python("-m", "gpusession", *arguments)

    def _python(self, *arguments):
        """Reads bytes, since text mode would turn the carriage returns of bars into new lines."""
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=self._folder,
            env=self._lab.env | _SETTINGS | {"KERAS_HOME": str(self._lab.folder / "keras")},
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
        stdout, stderr = done.stdout.decode(), done.stderr.decode()
        assert done.returncode == 0, stdout + stderr
        return stdout, stderr

    def _observe(self, stdout, stderr):
        folder = self._folder
        return Observation(output_of(stdout, folder), output_of(stderr, folder), files_in(folder))


@contextlib.contextmanager
def fresh_copy(name):
    with (
        tempfile.TemporaryDirectory(prefix="gpusession-test-") as folder,
        contextlib.closing(Lab(Path(folder).resolve())) as lab,
    ):
        yield Program(name, lab)
