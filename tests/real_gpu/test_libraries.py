"""Libraries that plan by the memory that is reported to them, and the recipe for pytest-xdist."""

import sys

from testbed import xdist_recipe
from testbed.standin import GiB

from .card import processes

SAVE_MODEL = """
import torch, transformers
config = transformers.GPT2Config(vocab_size=1000, n_embd=256, n_layer=2, n_head=4)
model, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.arange(16)[None]
expected = model(tokens).logits.detach()
model.save_pretrained(folder)
"""
LOAD_MODEL = """
model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map={!r})
logits = model(tokens.cuda()).logits.detach()
model.device.type, float((logits.cpu() - expected).abs().max())
"""
FREE = "torch.cuda.mem_get_info()[0], cupy.cuda.runtime.memGetInfo()[0]"


def test_transformers_loads_a_model_in_a_small_lease(lab):
    job = lab.holder("'2GiB'", HF_HUB_OFFLINE="1")
    job(f"folder = {str(lab.folder / 'model')!r}" + SAVE_MODEL)
    for device_map in ("cuda", "auto"):
        device, error = job(LOAD_MODEL.format(device_map))
        assert device == "cuda"
        assert error < 1e-3


def test_free_memory_counts_an_allocation_outside_the_pools(lab):
    """It runs under `run`, whose command has only the hooks that any child gets."""
    job = lab.process(prefix=(sys.executable, "-m", "gpusession", "run", "--mem", "8G", "--"))
    job("import cupy, torch")
    assert job(FREE) == (7 * GiB, 7 * GiB)
    job("pointer = cupy.cuda.runtime.malloc(4 * GiB)")
    [held] = processes().values()
    assert held > 4 * GiB
    assert job(FREE) == (8 * GiB - held, 8 * GiB - held)
    job("cupy.cuda.runtime.free(pointer)")
    assert job(FREE) == (7 * GiB, 7 * GiB)


def test_the_recipe_for_pytest_xdist(lab):
    done = xdist_recipe.run(lab, "assert torch.ones(8, device='cuda').sum().item() == 8")
    assert "4 passed" in done.stdout, done.stdout
