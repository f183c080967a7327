"""Runs the recipe for pytest-xdist, as its page prints it, on a small suite."""

import re

from testbed.lab import ROOT

SUITE = """
import gpusession, pytest, torch

@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU")
@pytest.mark.parametrize("number", range(4))
def test_on_the_gpu(number):
    {work}
    assert gpusession.current().memory == 4 * 2**30
    with pytest.raises(torch.cuda.OutOfMemoryError):
        torch.empty(4 * 2**30, dtype=torch.uint8, device="cuda")
"""


def run(lab, work, *, workers=2, launcher=()):
    """Run four tests. Each does the line *work*, and then meets its cap."""
    page = (ROOT / "docs/recipes.md").read_text()
    [conftest] = re.findall(r"```python\n(# conftest\.py\n.*?)```", page, re.DOTALL)
    project = lab.folder / "project"
    project.mkdir()
    (project / "conftest.py").write_text(conftest)
    (project / "test_gpu.py").write_text(SUITE.format(work=work))
    # The suite that calls this may have made gpusession importable only from its own folder.
    path = f"{ROOT}:{lab.env['PYTHONPATH']}"
    return lab.run(*launcher, "-m", "pytest", "-q", "-n", workers, cwd=project, PYTHONPATH=path)
