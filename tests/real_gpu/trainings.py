"""Trainings whose every bit is repeatable: ``trainings.py FRAMEWORK FILE [STEPS]``.

Each marks its steps in FILE, until it has made STEPS or there is a file `stop` beside that. It then
prints a hash of its weights.
"""

import hashlib
import itertools
import os
import sys
from pathlib import Path


def with_torch():
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch

    torch.use_deterministic_algorithms(True)
    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(
        torch.randn(2**16, 256), 256, shuffle=True, num_workers=2, pin_memory=True
    )
    layers = torch.nn.Linear(256, 2048), torch.nn.Dropout(), torch.nn.Linear(2048, 256)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in itertools.chain.from_iterable(itertools.repeat(data)):
        batch = batch.cuda(non_blocking=True)
        optimizer.zero_grad()
        (model(batch) - batch.roll(1, 1)).square().mean().backward()
        optimizer.step()
        torch.cuda.synchronize()
        yield lambda: layers[0].weight.detach().cpu().numpy()


def with_jax():
    os.environ["XLA_FLAGS"] = "--xla_gpu_autotune_level=0"
    import jax

    @jax.jit
    def step(weights, key):
        x = jax.random.normal(key, (1024, 1024))
        loss = jax.grad(lambda w: ((jax.numpy.tanh(x @ w) - x) ** 2).sum())
        return weights - 1e-4 * loss(weights)

    state = [jax.numpy.zeros((1024, 1024))]
    for number in itertools.count():
        state[0] = step(state[0], jax.random.key(number)).block_until_ready()
        yield lambda: jax.device_get(state[0])


def with_cupy():
    import cupy

    random, weights = cupy.random.default_rng(0), cupy.zeros((1024, 1024), "float32")
    while True:
        x = random.standard_normal((1024, 1024), "float32")
        weights -= 1e-4 * x.T @ (cupy.tanh(x @ weights) - x)
        cupy.cuda.Device().synchronize()
        yield weights.get


if __name__ == "__main__":
    framework, path, *steps = sys.argv[1:]
    with open(path, "wb", buffering=0) as marks:
        for number, weights in enumerate(globals()[f"with_{framework}"](), 1):
            marks.write(b".")
            if str(number) in steps or (not steps and Path(path).with_name("stop").exists()):
                print("weights", hashlib.sha256(weights().tobytes()).hexdigest())
                break
