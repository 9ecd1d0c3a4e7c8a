"""What the adapters refuse, in one process."""

import tempfile
from unittest import mock

import pytest
import transformers
from torch import nn

import stretto
from stretto import UsageError

with tempfile.TemporaryDirectory() as folder:
    trainer = transformers.Trainer(nn.Linear(2, 2), transformers.TrainingArguments(folder))
    with (
        mock.patch.object(transformers.Trainer, "_run_epoch", lambda self, model: None),
        pytest.raises(UsageError, match=r"transformers \S+ has no _run_epoch as Stretto knows"),
    ):
        stretto.wrap_trainer(trainer)
    with pytest.raises(UsageError, match="has not been wrapped"):
        stretto.engine_of(trainer.model)
    with pytest.raises(UsageError, match="no option 'shading'"):
        stretto.wrap_trainer(trainer, shading="zero2")
    with pytest.raises(UsageError, match="pipeline needs a loop of your own"):
        stretto.wrap_trainer(trainer, pipeline=2)
    with pytest.raises(UsageError, match="takes a Trainer, not a Linear"):
        stretto.wrap_trainer(trainer.model)
    assert stretto.wrap_trainer(trainer) is trainer
    trainer.create_accelerator_and_postprocess()  # As each trial of a search does.
    with pytest.raises(UsageError, match="wrapped already"):
        stretto.wrap_trainer(trainer)
print("passed")
