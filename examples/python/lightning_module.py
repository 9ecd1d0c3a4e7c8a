"""A LightningModule with FSDP. Started by hand, Lightning starts the ranks.

stretto run -n 2 --max-restarts 3 -- python lightning_module.py
"""

import torch
from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from stretto.lightning import Strategy


class Sine(LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.net(batch[0]), batch[1])
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=2e-2)


torch.manual_seed(0)
inputs = 6 * torch.rand(3200, 1) - 3
data = TensorDataset(inputs, inputs.sin())

trainer = Trainer(strategy=Strategy(), devices=2, max_epochs=1, gradient_clip_val=1.0)
trainer.fit(Sine(), DataLoader(data, batch_size=8))
trainer.print(f"loss {trainer.callback_metrics['loss']:.4f}")
