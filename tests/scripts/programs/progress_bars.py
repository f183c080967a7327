"""Bars of tqdm, with the output copied to a file by a class of the script's own."""

import sys

from tqdm import tqdm, trange
from tqdm.auto import tqdm as auto_tqdm


class Tee:
    def __init__(self, path):
        self.terminal = sys.stdout
        self.file = open(path, "a")

    def write(self, text):
        self.terminal.write(text)
        self.file.write(text)

    def flush(self):
        self.terminal.flush()
        self.file.flush()


sys.stdout = Tee("output.txt")
samples = [n / 10 for n in tqdm(range(5), desc="loading")]
print("Loaded", len(samples), "samples")


def train(rate):
    loss = 1.0
    for epoch in trange(2, desc="epochs"):
        for sample in auto_tqdm(samples, desc=f"epoch {epoch}"):
            loss -= rate * sample * loss
        tqdm.write(f"epoch {epoch}: loss {loss}")
    return loss


if __name__ == "__main__":
    print("result", train(0.1))
