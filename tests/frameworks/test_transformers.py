"""The Transformers `Trainer` on a small pretrained model, which it downloads."""

import numpy as np
import pytest
import torch
import transformers
from support import assert_same
from training import Counter

import stoker
from stoker.callbacks import TransformersCallback

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


class Recording(transformers.Trainer):
    def training_step(self, model, inputs, *arguments, **options):
        self.seen.append(dict(inputs))
        return super().training_step(model, inputs, *arguments, **options)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def train(tokenizer, folder, checkpoint=None):
    """With a collator that masks tokens at random, in the workers."""
    transformers.set_seed(0)
    texts = [f"Furnace {i} burns {'more and ' * (i % 4)}more coal each night." for i in range(12)]
    trainer = Recording(
        transformers.AutoModelForMaskedLM.from_pretrained(MODEL, num_hidden_layers=1),
        transformers.TrainingArguments(
            folder,
            num_train_epochs=2,
            per_device_train_batch_size=4,
            dataloader_num_workers=2,
            save_steps=4,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        ),
        transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5),
        [tokenizer(text) for text in texts],
    )
    trainer.seen = []
    loss = trainer.train(resume_from_checkpoint=checkpoint).training_loss
    return trainer.seen, loss


def test_patch_gives_the_stock_run_and_its_resume(tokenizer, tmp_path):
    def both(folder):
        return train(tokenizer, folder), train(tokenizer, folder, str(folder / "checkpoint-4"))

    counter = Counter()
    with stoker.patch(device_transform=counter):
        ours = both(tmp_path / "ours")
    assert counter.batches == len(ours[0][0]) + len(ours[1][0]) == 6 + 2
    assert_same(ours, both(tmp_path / "stock"))


def test_patch_with_auto_keeps_the_order(tokenizer, tmp_path):
    def texts(batches):
        return [torch.where(b["labels"] == -100, b["input_ids"], b["labels"]) for b in batches]

    counter = Counter()
    with stoker.patch(num_workers="auto", device_transform=counter):
        ours, _ = train(tokenizer, tmp_path / "ours")
    assert counter.batches == 6
    assert_same(texts(ours), texts(train(tokenizer, tmp_path / "stock")[0]))


def test_the_callback_reaches_the_loggers_before_it(keeps_all, tmp_path):
    class Logger(transformers.TrainerCallback):
        def on_log(self, *_arguments, logs, **_parts):
            logged.append(dict(logs))

    class Files:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"input_ids": np.load(path), "labels": index % 2}

    np.save(path := tmp_path / "ids.npy", np.arange(5))
    logged, sizes = [], {"hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 24}
    options = {"per_device_train_batch_size": 2, "logging_steps": 2, "num_train_epochs": 2}
    trainer = transformers.Trainer(
        transformers.BertForSequenceClassification(transformers.BertConfig(**sizes)),
        transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **options),
        train_dataset=Files(),
        callbacks=[Logger(), TransformersCallback()],
    )
    with stoker.patch(cache_bytes="1MB"):
        trainer.train()
    for logs in logged[:-1], trainer.state.log_history[:-1]:
        assert [entry["stoker/workers"] for entry in logs] == [0] * 4
        assert logs[-1]["stoker/cache_hit_share"] == 1 > logs[-1]["stoker/waiting_share"] > 0
