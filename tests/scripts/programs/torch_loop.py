"""A plain PyTorch loop, with a DataLoader under each start method."""

import csv
import os
import random

import numpy as np
import torch
import torch.backends.cudnn as cudnn
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

torch.set_num_threads(1)
torch.set_default_dtype(torch.float64)
torch.set_float32_matmul_precision("high")
torch.set_printoptions(precision=7)

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WEIGHTS = torch.tensor([1.0, -2.0, 0.5])


def set_seed(seed):
    os.environ["PYTHONHASHSEED"] = str(seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    torch.cuda.manual_seed_all(seed)
    torch.backends.cudnn.deterministic = True
    cudnn.benchmark = False


def seed_worker(worker_id):
    np.random.seed(torch.initial_seed() % 2**32)


class NoisyRows(Dataset):
    def __init__(self, length):
        self.rows = torch.randn(length, 3)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index]
        return row, row @ WEIGHTS + np.random.normal(scale=0.1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(3, 8)
        self.out = nn.Linear(8, 1)

    def forward(self, x):
        return self.out(F.relu(self.hidden(x))).squeeze(-1)


@torch.no_grad()
def evaluate(model, rows):
    model.eval()
    return F.mse_loss(model(rows.to(device)).cpu(), rows @ WEIGHTS)


def train(rate):
    set_seed(0)
    data = NoisyRows(32)
    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    print(model, torch.get_float32_matmul_precision(), torch.get_num_threads())
    with open("losses.csv", "w", newline="") as file:
        for method in ["fork", "spawn", "forkserver"]:
            loader = DataLoader(
                data,
                batch_size=8,
                shuffle=True,
                num_workers=1,
                worker_init_fn=seed_worker,
                multiprocessing_context=method,
            )
            for x, y in loader:
                optimizer.zero_grad()
                loss = F.mse_loss(model(x.to(device)), y.to(device))
                loss.backward()
                optimizer.step()
                csv.writer(file).writerow([method, loss.item()])
            print(method, loss.detach())
    torch.save(model, "model.pt")
    return evaluate(torch.load("model.pt", weights_only=False), data.rows).item()


if __name__ == "__main__":
    print("result", train(0.1))
