"""Run this folder's tests under Wine: ``python tests/windows/wine.py CACHE [PYTEST ARGUMENTS]``.

It needs Debian on x86-64, and micromamba. Windows' Python, the wheels and Wine's prefix are kept
in CACHE.
"""

import importlib.util
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # It comes with pytest.

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
PYTHON = "3.12"
COMPILER = "x86_64-w64-mingw32-gcc"
#: Debian's packages, by a program that they bring.
PACKAGES = {"wine": ["wine", "wine64"], COMPILER: ["gcc-mingw-w64-x86-64-win32"]}
# pip judges markers by the machine that it runs on, so it would miss pytest's need of colorama.
TEST_WHEELS = ["pytest>=8", "pytest-timeout", "colorama"]


def run(*argv, **options):
    if subprocess.run(argv, stdin=subprocess.DEVNULL, **options).returncode:
        sys.exit(f"This failed: {' '.join(map(str, argv))}")


def need_programs():
    if not shutil.which("micromamba"):
        sys.exit("micromamba is not on the PATH. It fetches Python for Windows from conda-forge.")
    missing = [name for tool, names in PACKAGES.items() if not shutil.which(tool) for name in names]
    if not missing:
        return
    install = ["apt-get", "install", "-y", "--no-install-recommends", *missing]
    if os.geteuid() != 0 or not os.environ.get("CI"):
        sys.exit(f"Some of Debian's packages are missing. As root, run: {' '.join(install)}")
    run("apt-get", "update", "-qq")
    run(*install, "-qq", env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"})


def once(folder, recipe, make):
    """Make *folder* anew, unless it was finished from the same *recipe*."""
    done = folder.with_suffix(".done")
    if folder.is_dir() and done.exists() and done.read_text() == recipe:
        return
    done.unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    make(folder)
    done.write_text(recipe)


def fetch_python(folder):
    places = "--root-prefix", folder.with_name("mamba"), "--prefix", folder
    source = "--platform", "win-64", "--override-channels", "--channel", "conda-forge"
    run("micromamba", "create", "--yes", "--quiet", *places, *source, f"python={PYTHON}")


def requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [*project["dependencies"], *TEST_WHEELS]


def fetch_wheels(folder):
    # An environment that uv made has no pip.
    has_pip = importlib.util.find_spec("pip")
    pip = [sys.executable, "-m", "pip"] if has_pip else [shutil.which("pip") or "pip"]
    quietly = "--quiet", "--no-warn-conflicts"  # What is installed here has no bearing on them.
    target = "--platform", "win_amd64", "--python-version", PYTHON, "--only-binary=:all:"
    run(*pip, "install", *quietly, *target, "--target", folder, *requirements())


def build_driver(system32):
    for source in (HERE / "driver").glob("*.c"):
        run(COMPILER, "-shared", "-Wall", "-Werror", "-o", system32 / f"{source.stem}.dll", source)


def on_windows(path):
    return "Z:" + str(path).replace("/", "\\")


def main(cache, arguments):
    need_programs()
    cache.mkdir(parents=True, exist_ok=True)
    python, wheels, prefix = cache / "python", cache / "wheels", cache / "prefix"
    once(python, PYTHON, fetch_python)
    once(wheels, " ".join([PYTHON, *requirements()]), fetch_wheels)
    env = {name: os.environ[name] for name in ("PATH", "HOME", "USER") if name in os.environ}
    env |= {
        "LANG": "C.UTF-8",
        "WINEPREFIX": str(prefix),
        "WINEDEBUG": "-all",
        # No offer to download Mono or Gecko, and no menu entries in the user's home.
        "WINEDLLOVERRIDES": "mscoree=;mshtml=;winemenubuilder.exe=",
        "WINEPATH": f"{on_windows(python)};{on_windows(python / 'Library/bin')}",
        "PYTHONPATH": f"{on_windows(ROOT)};{on_windows(wheels)}",
        "PYTHONPYCACHEPREFIX": on_windows(cache / "bytecode"),
    }
    try:
        once(prefix, "", lambda _: run("wine", "wineboot", "--init", env=env))
        build_driver(prefix / "drive_c/windows/system32")
        # The conftest above this folder needs Linux.
        here = on_windows(HERE)
        pytest = ["-m", "pytest", "-p", "no:cacheprovider", "--confcutdir", here, here, *arguments]
        # On drive Z: a path such as /proc would exist, as it does not on Windows. And Python
        # cannot start on some kinds of Unix stream, so it gets pipes.
        tests = subprocess.Popen(
            ["wine", python / "python.exe", "-u", *pytest],
            env=env,
            cwd=prefix / "drive_c",
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        relay = threading.Thread(target=show, args=[tests.stdout], daemon=True)
        relay.start()
        status = tests.wait()
    finally:
        for option in ("--kill", "--wait"):  # Only the processes of our own prefix.
            subprocess.run(["wineserver", option], env=env)
    relay.join(5)
    return status


def show(pipe):
    while data := os.read(pipe.fileno(), 65536):
        sys.stdout.buffer.write(data)
        sys.stdout.flush()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # So that Wine is still shut down.
    sys.exit(main(Path(sys.argv[1]).resolve(), sys.argv[2:]))
