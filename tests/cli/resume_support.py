"""Runs of `stretto train` that are stopped, broken and resumed, and the unbroken one to equal."""

from dataclasses import dataclass
from pathlib import Path

from train_support import Setting, call, make_model, make_text, read_lines

STEPS = 12


def make_setting(folder):
    """Dropout is on, and an epoch takes a little over three steps."""
    make_model(folder / "model", attn_pdrop=0.2, embd_pdrop=0.2, resid_pdrop=0.2)
    return Setting(
        model=folder / "model",
        data=make_text(folder / "train.txt", 23 * 16 + 9, seed=1),
        val_data=make_text(folder / "held-out.txt", 5 * 16 + 1, seed=2),
        steps=STEPS,
        eval_every=5,
        lr=0.01,
        lr_schedule="cosine",
    )


@dataclass
class Run:
    stretto: str
    setting: Setting
    folder: Path

    def words(self, *more):
        words = [self.stretto, "train", *self.setting.flags(), "--out", self.folder, *more]
        return [str(word) for word in words]

    def train(self, *more, status=0):
        result = call(*self.words(*more))
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def numbers(self):
        keys = ("step", "loss", "grad_norm", "lr", "val_loss")
        lines = read_lines(self.folder / "metrics.jsonl")
        return [{key: line[key] for key in keys if key in line} for line in lines]

    def losses(self):
        return [line["loss"] for line in self.numbers()]

    def bits(self):
        return self.numbers(), (self.folder / "model/model.safetensors").read_bytes()

    def events(self, kind):
        return [line for line in read_lines(self.folder / "events.jsonl") if line["event"] == kind]

    def checkpoints(self):
        return {path.name for path in (self.folder / "checkpoints").iterdir()} - {".lock"}
