"""A LightningModule with a callback, a CSV logger and a checkpoint that is loaded again."""

import warnings

import lightning as L
import torch
from lightning.pytorch.callbacks import Callback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset

warnings.filterwarnings("ignore", ".*does not have many workers.*")
torch.set_float32_matmul_precision("medium")


class Regressor(L.LightningModule):
    def __init__(self, rate, width=8):
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        )

    def training_step(self, batch, batch_idx):
        x, y = batch
        loss = torch.nn.functional.mse_loss(self.layers(x), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.rate)


class PrintLoss(Callback):
    def on_train_epoch_end(self, trainer, module):
        print(f"epoch {trainer.current_epoch}: {trainer.callback_metrics['loss']:.6f}")


def train(rate):
    L.seed_everything(7, workers=True)
    x = torch.randn(32, 3)
    loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8, shuffle=True)
    checkpoints = ModelCheckpoint("checkpoints", monitor="loss")
    trainer = L.Trainer(
        max_epochs=2,
        logger=CSVLogger("logs"),
        log_every_n_steps=1,
        callbacks=[checkpoints, PrintLoss()],
        enable_progress_bar=False,
    )
    trainer.fit(Regressor(rate), loader)
    best = Regressor.load_from_checkpoint(checkpoints.best_model_path)
    return best.layers(x).sum().item()


if __name__ == "__main__":
    print("result", train(0.1))
