"""Data-parallel training. The job claims its GPUs together, and each rank adopts its own.

gpusession run --count 2 -- torchrun --nproc-per-node 2 examples/distributed.py
"""

import torch
import torch.distributed as dist

import gpusession

with gpusession.acquire() as dev:
    on_gpu = dev.device != "cpu"
    if on_gpu:
        torch.cuda.set_device(dev.device)
    dist.init_process_group("nccl" if on_gpu else "gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(dev.device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        x = torch.randn(64, 1, device=dev.device)
        optimizer.zero_grad()
        (model(x) - 3 * x).square().mean().backward()
        optimizer.step()
    slope = model.module.weight.item()
    print(f"rank {dist.get_rank()}: slope {slope:.2f} on GPU {dev.index} ({dev.name})")
    dist.destroy_process_group()
