"""``python tasks.py test`` runs the default sessions; ``-s NAME`` or ``-t heavy`` picks others.

The heavy sessions that mostly wait or install also have the tag ``beside``. CI runs them beside the
rest.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import nox

sys.path.insert(0, str(Path(__file__).parent))
from tasks import cuda_major

nox.options.sessions = ["lint", "tests"]
nox.options.reuse_venv = "yes"
nox.options.download_python = "never"

PROJECT = nox.project.load_toml("pyproject.toml")
#: Each session leaves a report here, from which `skips` tells what ran nowhere.
REPORTS = Path(".nox/reports").absolute()
SUPPORT = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, ["support", "."]))}
THIS_PYTHON = "{}.{}".format(*sys.version_info)
NEWEST_PYTHON = nox.project.python_versions(PROJECT)[-1]
TORCH = "torch==2.14.1"
#: For the large frameworks. Compiling all their modules takes minutes, and few are ever imported.
NO_COMPILE = "--no-compile"
OLD_STACKS = {
    "2.7": ["tensorflow-gpu==1.15.0", "protobuf<3.18", "grpcio==1.39.0", "Theano==1.0.5"],
    "3.7": ["tensorflow-gpu==1.15.5", "protobuf<3.21", "Theano==1.0.5"],
}


def install(session, group, *more):
    compiler = ["ziglang"] if group == "test" and not shutil.which("cc") else []
    session.install(
        "-q", "-e", ".", *nox.project.dependency_groups(PROJECT, group), *compiler, *more
    )


def pytest(session, *arguments, python="python", part=""):
    report = f"--junitxml={REPORTS / session.name}{part}.xml"
    session.run(python, "-m", "pytest", report, *arguments, *session.posargs)


def find_python(version):
    """One that runs: on the path, or else among pyenv's."""
    installed = Path.home().glob(f".pyenv/versions/{version}.*/bin/python")
    for python in [shutil.which(f"python{version}"), *installed]:
        if python and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
            return str(python)
    return version


def has_sshd():
    return os.path.exists("/usr/sbin/sshd")


@nox.session
def lint(session):
    install(session, "lint")
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy")
    session.run("mypy", "--platform", "win32")
    session.run("lint-imports")


@nox.session
def tests(session):
    install(session, "test", "jax")
    pytest(session, "-n", "3")


@nox.session(tags=["heavy"])
def slow(session):
    """The tests that would take the default suite past five minutes."""
    install(session, "test", "jax", "-e", ".[monitor]")
    pytest(session, "-n", "4", "-m", "slow")  # Many of them mostly wait.


for version in nox.project.python_versions(PROJECT):
    if version != THIS_PYTHON:

        @nox.session(name=f"python{version}", venv_backend="none", tags=["heavy"])
        def other_python(session, version=version):
            """The tests that depend on the interpreter: forks, threads and imports."""
            python, home = find_python(version), Path(".nox", f"python{version}")
            if python == version:
                session.skip(f"Python {version} is not installed")
            session.run(python, "-m", "venv", home)
            packages = nox.project.dependency_groups(PROJECT, "test")
            session.run(home / "bin/python", "-m", "pip", "install", "-q", "-e", ".", *packages)
            files = [
                "tests/claim/test_one_process.py",
                "tests/claim/test_children.py",
                "tests/claim/test_nesting.py",
                "tests/jobs/test_sending.py",
                "tests/policy/test_file.py",
            ]
            versions = nox.project.python_versions(PROJECT)
            is_oldest_or_newest = version in (versions[0], versions[-1])
            if is_oldest_or_newest:
                files += [f"tests/jobs/test_{name}.py" for name in ("executor", "setup", "submit")]
            pytest(session, "-n", "3", *files, python=home / "bin/python")
            if is_oldest_or_newest:
                standard = "tests/jobs/test_standard_executor.py"
                arguments = "-n", "2", "-m", "slow", standard
                pytest(session, *arguments, python=home / "bin/python", part="-standard")


@nox.session(tags=["heavy"])
def tensorflow(session):
    """The real wheel's allocator on the stand-in driver."""
    install(session, "test", "tensorflow", NO_COMPILE)
    pytest(session, "-n", "3", "tests/frameworks/test_tensorflow.py", "tests/test_standin.py")


@nox.session(tags=["heavy"])
def frameworks(session):
    """PyTorch's allocator on the stand-in driver, which needs a CUDA 13 build; JAX and CuPy."""
    install(session, "test", TORCH, "jax", "cupy-cuda13x", "transformers", NO_COMPILE)
    files = [
        "tests/frameworks/test_torch.py",
        "tests/frameworks/test_jax_and_cupy.py",
        "tests/frameworks/test_sweeps.py",
    ]
    pytest(session, "-n", "2", *files, "tests/test_standin.py")


@nox.session(tags=["heavy", "beside"])
def legacy(session):
    """Old stacks under ``run``: PyTorch 2.9; TensorFlow 1.15 and Theano on Python 2.7 and 3.7."""
    install(session, "test", "torch==2.9.1", NO_COMPILE)
    env = {"PYTHONUSERBASE": str(session.cache_dir.absolute() / "old-stacks")}
    for version, packages in OLD_STACKS.items():
        python = find_python(version)
        if python != version:
            env[f"PYTHON{version.replace('.', '')}"] = python
            command = python, "-m", "pip", "install", "-q", "--user", "--prefer-binary", *packages
            session.run(*command, "--ignore-installed", env=env, external=True, silent=True)
    session.env.update(env)
    pytest(session, "-n", "2", "tests/frameworks/test_old_stacks.py")


@nox.session(tags=["heavy", "beside"])
def old_kernel(session):
    """``park_after`` on the ipykernel and IPython that Colab has."""
    install(session, "test", "ipykernel==6.17.1", "ipython==7.34.0")
    pytest(session, "-n", "2", "tests/parking/test_notebook.py")


@nox.session(tags=["heavy", "beside"])
def integrations(session):
    """The real Optuna and Hydra, with Hydra's own suites for launchers."""
    install(session, "test", "jax", "-e", ".[optuna,hydra]")
    pytest(session, "-n", "3", "tests/integrations")


@nox.session(tags=["heavy"], venv_backend="none")
@nox.parametrize("version", [THIS_PYTHON, NEWEST_PYTHON], ids=["this", "newest"])
def scripts(session, version):
    """Ordinary programs with the real frameworks, alone and under each launcher."""
    python = find_python(version)
    if python == version:
        session.skip(f"Python {version} is not installed")
    # On this Python it adds to the environment of `frameworks`, which has PyTorch already.
    home = Path(".nox", "frameworks" if version == THIS_PYTHON else f"python{version}")
    if not home.exists():
        session.run(python, "-m", "venv", home)
    python = home / "bin/python"
    session.run(python, "-m", "pip", "install", "-q", "uv")  # pip takes minutes over PyTorch.
    packages = "-e", ".", TORCH, *nox.project.dependency_groups(PROJECT, "test", "scripts")
    session.run(python, "-m", "uv", "pip", "install", "-q", "--python", python, *packages)
    pytest(session, "-n", "2", "--dist", "loadgroup", "tests/scripts", python=python)


@nox.session(tags=["heavy", "beside"])
def servers(session):
    """The real Dask, ssh and sshd, in a network namespace that has only loopback. It needs root."""
    if not has_sshd():
        session.skip("sshd is not installed. On Debian: apt install openssh-server iproute2")
    install(session, "test", "-e", ".[dask]")
    report = f"--junitxml={REPORTS / session.name}.xml"
    tests = "-m", "pytest", report, "-n", "3", "tests/servers", *session.posargs
    session.run("python", "-m", "testbed.servers", *tests, env=SUPPORT)


@nox.session(tags=["heavy", "beside"])
def spark(session):
    """Real executors on this machine, with stand-in GPUs."""
    if not (shutil.which("java") or os.environ.get("JAVA_HOME")):
        session.error("Spark needs Java 17 or later. On Debian: apt install default-jre-headless")
    install(session, "test", "-e", ".[spark]", "pandas", "pyarrow")
    pytest(session, "tests/frameworks/test_spark.py")


@nox.session(tags=["heavy", "beside"])
def slurm(session):
    """A real one-node Slurm in namespaces of its own. It needs root."""
    if not shutil.which("slurmctld"):
        session.skip("Slurm is not installed. On Debian: apt install slurmctld slurmd slurm-client")
    install(session, "test")
    pytest(session, "tests/frameworks/test_real_slurm.py")


@nox.session(tags=["heavy", "beside"])
def prometheus(session):
    """A real Prometheus reads the monitor's metrics through node-exporter, on loopback."""
    if not all(map(shutil.which, ["prometheus", "promtool", "prometheus-node-exporter"])):
        session.skip("On Debian: apt install prometheus prometheus-node-exporter")
    install(session, "test")
    pytest(session, "tests/frameworks/test_prometheus.py")


@nox.session(tags=["heavy", "beside"])
def windows(session):
    """Locks, crashes and the queue under Wine."""
    install(session, "test")
    cache, report = session.cache_dir.absolute() / "wine", f"--junitxml=Z:{REPORTS}/windows.xml"
    session.run("python", "tests/windows/wine.py", cache, report)


@nox.session(tags=["heavy", "beside"])
def package(session):
    """Install from a wheel and from a git URL, outside the checkout, and run the README's sweep."""
    install(session, "test", "build")
    pytest(session, "tests/install")


@nox.session(tags=["heavy", "beside"])
def docs(session):
    install(session, "docs")
    session.run("sphinx-build", "-q", "-W", "-E", "docs", "docs/_build")


@nox.session(venv_backend="none")
def skips(session):
    """After the default and the heavy sessions: fail if a test ran in none of them."""
    session.run(sys.executable, "-m", "testbed.skips", REPORTS, env=SUPPORT)


@nox.session
def soak(session):
    """300 processes and 5,000 grants, with random kills. As root it runs as three users."""
    install(session, "test")
    session.run("python", "-m", "testbed.soak", *session.posargs, env=SUPPORT)


def install_for_gpu(session, *more):
    major = cuda_major()
    if major is None or major < 12:
        session.error("this needs an NVIDIA GPU with a driver for CUDA 12 or later")
    if session.venv_backend != "none":  # With --no-venv, the frameworks at hand are used.
        major = min(major, 13)
        torch = "torch>=2.11" if major == 13 else "torch<2.11"
        others = [f"jax[cuda{major}]", f"cupy-cuda{major}x", f"numba-cuda[cu{major}]"]
        install(session, "test", torch, *others, *more)


@nox.session
def bench(session):
    """Every figure in docs/measurements.md but the caps'. Those with peers need a real GPU."""
    if cuda_major() is None:
        install(session, "test")
    else:
        install_for_gpu(session, *nox.project.dependency_groups(PROJECT, "peers"))
    parts = [
        "overhead",
        "queueing",
        "jobs",
        "usage",
    ]
    if cuda_major():
        parts += ["peers", "throughput", "sizing", "parking", "warm_starts", "computing_time"]
    if has_sshd() and os.geteuid() == 0:
        session.install("-q", "-e", ".[dask]")
        parts.append("servers")
    for part in session.posargs or parts:
        session.run("python", f"benchmarks/{part}.py", env=SUPPORT)


@nox.session
def gpu(session):
    """The real thing. GPU 0 must be idle and have 24 GiB or more."""
    install_for_gpu(session, "transformers", "accelerate", "lightning", "optuna", "-e", ".[dask]")
    pytest(session, "-s", "tests/real_gpu")
