"""The commands, under trainers that build each loader only when they need it."""

import json
import subprocess
import sys

import pytest
from support import PATIENCE, script_environment

DATA = """
import torch

class Training(list): ...
class Validation(list): ...
rows = [{"input_ids": torch.tensor([1, i]), "labels": i % 2} for i in range(8)]
"""
LIGHTNING = """
import lightning

class Data(lightning.LightningDataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Training(rows), 2, True)

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
    def training_step(self, batch):
        return (self.weight * batch["labels"]).sum()
    def validation_step(self, batch): ...
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
    def val_dataloader(self):
        return torch.utils.data.DataLoader(Validation(rows), 2)

lightning.Trainer(max_epochs=1, logger=False, num_sanity_val_steps={}).fit(Model(), Data())
"""
TRANSFORMERS = """
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

model = BertForSequenceClassification(BertConfig(hidden_size=12, num_hidden_layers=1))
datasets = {"train_dataset": Training(rows), "eval_dataset": Validation(rows)}
Trainer(model, TrainingArguments("output", per_device_train_batch_size=2), **datasets).train()
"""


@pytest.mark.parametrize(
    "script",
    [LIGHTNING.format(2), LIGHTNING.format(0), TRANSFORMERS],
    ids=["validation first", "training first", "transformers"],
)
def test_training_and_validation_are_checked(script, tmp_path):
    (tmp_path / "train.py").write_text(DATA + script)
    command = [sys.executable, "-m", "stoker", "run", "--check", "--json", "out.json"]
    subprocess.run(
        [*command, "train.py"],
        cwd=tmp_path,
        env=script_environment(),
        timeout=3 * PATIENCE,
        check=True,
    )
    checks = json.loads((tmp_path / "out.json").read_text())["checks"]
    datasets = sorted(check["name"].split()[2].rstrip(",") for check in checks)
    assert datasets == ["Training", "Validation"]
    assert all(check["equal"] for check in checks)


@pytest.mark.parametrize("script", [LIGHTNING.format(2), TRANSFORMERS], ids=["lightning", "hf"])
def test_the_doctor_times_a_trainers_step_and_leaves_no_checkpoint(script, tmp_path):
    (tmp_path / "train.py").write_text(DATA + script)
    command = [sys.executable, "-m", "stoker", "doctor", "--budget", "9", "--json", "out.json"]
    options = {"cwd": tmp_path, "env": script_environment(), "timeout": 3 * PATIENCE}
    subprocess.run([*command, "train.py"], **options, check=True)
    advice = json.loads((tmp_path / "out.json").read_text())["doctor"]
    datasets = dict.fromkeys(trial["loader"].split()[2].rstrip(",") for trial in advice["trials"])
    assert list(datasets) == ["Training", "Validation"]
    assert advice["step_seconds"] > 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.json", "train.py"]
