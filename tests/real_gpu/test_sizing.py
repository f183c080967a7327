"""``mem="auto"``, and libraries that plan by the lease."""

import sys

import pytest

from testbed.lab import eventually
from testbed.standin import GiB

from .card import processes

#: Each holds so many GiB for an instant, and then gives its cache back.
SPIKES = {
    "torch": "import torch; torch.ones(n // 4, device='cuda'); torch.cuda.empty_cache()",
    "cupy": "import cupy; cupy.ones(n, 'u1'); cupy.get_default_memory_pool().free_all_blocks()",
    "jax": "import jax.numpy as np; np.ones((n // 2**20, 2**20), 'uint8').block_until_ready()",
}


def spike(lab, framework, gibibytes):
    code = f"import os; n = int(os.environ['NEED']) * 2**30; {SPIKES[framework]}"
    done = lab.command("run", "--mem", "auto", sys.executable, "-c", code, NEED=str(gibibytes))
    print(*(line for line in done.stderr.splitlines() if line.startswith("gpusession")), sep="\n")
    return done, lab.history()[-1]


@pytest.mark.parametrize("framework", SPIKES)
def test_a_spike_is_seen_and_a_need_that_triples_is_met(lab, framework):
    _, first = spike(lab, framework, 4)
    assert 4.3 * GiB < first["peak"] < 5 * GiB
    _, grown = spike(lab, framework, 12)
    assert (grown["state"], grown["attempts"] > 1, grown["peak"] // GiB) == ("done", True, 12)


def test_one_that_no_card_holds_fails_after_the_largest(lab):
    spike(lab, "cupy", 20)
    done, job = spike(lab, "cupy", 500)
    assert (done.returncode, job["cause"], job["attempts"] > 1) == (1, "own_out_of_memory", True)
    assert job["memory"] > 0.95 * lab.status()["gpus"][0]["total"]
    assert done.stderr.count("OutOfMemoryError: Out of memory") == job["attempts"]


MAKE_MODEL = """
import torch, transformers
config = transformers.LlamaConfig(
    vocab_size=1000, hidden_size=2048, intermediate_size=5632, num_hidden_layers=16,
    num_attention_heads=16,
)
with torch.device("cuda"):
    model = transformers.LlamaForCausalLM(config).eval()
with torch.no_grad():
    torch.save(model(torch.arange(64, device="cuda")[None]).logits.cpu(), folder + "/logits.pt")
model.save_pretrained(folder)
sum(p.nbytes for p in model.parameters())
"""
LOAD_MODEL = """
model = transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="auto")
with torch.no_grad():
    logits = model(torch.arange(64, device="cuda")[None]).logits.cpu()
set(model.hf_device_map.values()), float((logits - torch.load(folder + "/logits.pt")).abs().max())
"""
CHURN = """
while True:
    pointer = cuda.alloc(10 * GiB)
    time.sleep(0.05)
    cuda.free(pointer)
"""
TOOLS = """
import lightning, torch, triton, triton.language as tl

@triton.jit
def double(pointer):
    places = pointer + tl.arange(0, 128)
    tl.store(places, 2 * tl.load(places))

x = torch.ones(128, device="cuda")
double[(1,)](x)
assert x.sum() == 256

@torch.compile(fullgraph=True)
def scaled(x):
    return x.sin().square() + torch.cuda.get_device_properties(0).total_memory // 2**30

assert (scaled(0 * x) == 7).all()

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

trainer = lightning.Trainer(accelerator="gpu", max_steps=5, barebones=True)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(64, 8), 4))
assert trainer.global_step == 5

import accelerate.utils, cupy
assert torch.cuda.mem_get_info()[1] == torch.accelerator.get_memory_info()[1] == 7 * 2**30
assert cupy.cuda.Device().mem_info == cupy.cuda.runtime.memGetInfo() == (7 * 2**30, 7 * 2**30)
assert 6 * 2**30 < accelerate.utils.get_max_memory()[0] <= 7 * 2**30
"""


def test_libraries_plan_by_the_lease(lab):
    (script := lab.folder / "tools.py").write_text(TOOLS)
    words = [sys.executable, "-m", "gpusession", "run", "--mem", "8G", sys.executable, str(script)]
    tools = lab.process().start(f"import subprocess; subprocess.call({words})")
    folder = f"folder = {str(lab.folder)!r}\n"
    loader = lab.holder("'3GiB'").start(
        folder + "import torch, transformers.models.llama.modeling_llama"
    )
    assert lab.holder("'8GiB'")(folder + MAKE_MODEL) > 3 * GiB
    lab.holder("'11GiB'", uses=0).start(CHURN)
    loader.result()
    places, error = loader(LOAD_MODEL)
    print(places, error, loader("dev.usage()"))
    assert (places, error < 1e-4) == ({0, "cpu"}, True)
    assert loader("dev.usage().peak") <= 3 * GiB
    assert tools.result() == 0, tools.said


CUPY_QUERIES = """
import cupy
(
    cupy.cuda.runtime.memGetInfo(),
    cupy.cuda.Device().mem_info,
    cupy.cuda.runtime.getDeviceProperties(0)["totalGlobalMem"],
)
"""


def test_cupy_reports_the_lease_and_counts_its_peak(lab):
    job = lab.holder("'8GiB'")
    job("import cupy; memory = cupy.cuda.alloc(2 * GiB); dev.resize('10GiB')")
    assert job(CUPY_QUERIES) == ((7 * GiB, 9 * GiB), (7 * GiB, 9 * GiB), 9 * GiB)
    assert job("memory.device.mem_info") == (7 * GiB, 9 * GiB)
    job.kill()
    eventually(lambda: not processes())
    job = lab.holder("'auto'")
    assert job(CUPY_QUERIES)[2] > 23 * GiB
    job("[cupy.cuda.alloc(n * GiB) and None for n in (1, 2, 3, 4)]; dev.release()")
    assert lab.history()[-1]["peak"] // GiB == 4
