"""Which of a job's earlier loads is expected of its next run."""

import pytest

from gpusession._core.model import Load
from gpusession._core.request import Identity
from gpusession._core.sizing import Run
from gpusession._store import memory_samples
from gpusession._store.database import Store

JOB, SIBLING = Identity("train.py", "--seed 1"), Identity("train.py", "--seed 2")
WHOLE, PARTIAL = Load(0.3, 0.5, 20), Load(0.5, 0.5, None)


@pytest.mark.parametrize(
    ("earlier", "expected"),
    [
        ([(JOB, None)], None),
        ([(JOB, PARTIAL)], PARTIAL),
        ([(JOB, WHOLE), *[(JOB, PARTIAL), (JOB, None)] * 30], WHOLE),
        ([(SIBLING, WHOLE), (JOB, PARTIAL)], WHOLE),
        ([(JOB, WHOLE), (SIBLING, Load(0.9, 1, 5))], WHOLE),
        ([(JOB, WHOLE), (JOB, Load(1, 1, None))], Load(0.6, 1, 20)),
    ],
)
def test_a_whole_run_is_not_hidden_by_runs_that_were_alone_in_part(
    tmp_path, monkeypatch, earlier, expected
):
    monkeypatch.setenv("GPUSESSION_STATE", str(tmp_path / "state"))
    for identity, load in earlier:
        memory_samples.save_now(memory_samples.MemorySample(identity, Run("done", 2, 1), load))
    assert Store().read(lambda db: memory_samples.load_of(db, JOB)) == expected
