"""Choosing a GPU by its model."""

import pytest

from gpusession import InvalidRequestError, NoGpuError, ReselectionError
from gpusession._core.models import parse_models, preference
from testbed.standin import GiB

MIXED = {"GPUSESSION_SIMULATE": "1x24GiB:A10, 2x80 GiB:A100 PCIe,1x16G"}


@pytest.mark.parametrize(
    ("model", "name", "matches"),
    [
        ("a100", "NVIDIA A100-SXM4-80GB", True),
        ("A10", "NVIDIA A100-SXM4-80GB", False),
        ("A100", "NVIDIA RTX A1000", False),
        ("A10", "NVIDIA A10G", True),
        ("L4", "NVIDIA L40S", False),
        ("rtx3090", "NVIDIA GeForce RTX 3090 Ti", True),
        ("090", "NVIDIA GeForce RTX 3090", False),
        ("A100 SXM", "NVIDIA A100-SXM4-80GB", True),
    ],
)
def test_a_part_of_a_name_matches_but_a_part_of_a_number_does_not(model, name, matches):
    assert (preference(name, parse_models(model)) == 0) == matches


@pytest.mark.parametrize("model", ["", "A100,", [], [100], 100, b"A100", "-"])
def test_what_names_no_model_is_refused(model):
    with pytest.raises(InvalidRequestError, match="model="):
        parse_models(model)


def test_the_first_model_is_preferred_and_its_cards_are_still_spread(build):
    lab = build(1)
    jobs = [lab.holder("0.4, model=['A100', 'a10']", **MIXED) for _ in range(5)]
    assert [job("dev.index") for job in jobs] == [1, 2, 1, 2, 0]
    assert jobs[0]("dev.name, dev.memory") == ("simulated A100 PCIe", 32 * GiB)
    with pytest.raises(ReselectionError, match="whose model is simulated A100"):
        jobs[0]("acquire(model='A10')")


def test_no_match_lists_the_models_at_every_door(build):
    lab, here = build(1), "has: simulated A10, simulated A100 PCIe, simulated GPU"
    for call in (
        "acquire(model='H100')",
        "gpusession.Executor(model='H100').submit(id, 1).result()",
    ):
        with pytest.raises(NoGpuError, match=here):
            lab.process(**MIXED)(call)
    for command in ("run", "submit"):
        assert here in lab.command(command, "--model", "H100,L4", "true", **MIXED).stderr


def test_a_job_that_waits_for_one_model_blocks_none_for_another(build):
    lab = build(1)
    lab.holder("model='A10'", **MIXED)
    blocked, free = (lab.submit("--model", m, "true", **MIXED)[0] for m in ("A10", "A100"))
    assert lab.command("wait", free, **MIXED).returncode == 0
    assert lab.states()[blocked] == "queued"
