"""The substitutes for Transformers' collators, against the collators themselves."""

import logging
import random
import warnings

import datasets
import pytest
import tokenizers
import torch
import transformers
from support import assert_parity, assert_same, seed_all
from torch.utils.data import Subset
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorForSeq2Seq,
    DataCollatorForTokenClassification,
    DataCollatorWithPadding,
    DefaultDataCollator,
    default_data_collator,
)
from transformers.trainer_utils import RemoveColumnsCollator

import stoker
from stoker.compiler.collate import cells
from stoker.compiler.collate.padding import Padding
from stoker.compiler.strategies.collates import CollateStrategy
from stoker.fetch.map_style import Filled

Stock = torch.utils.data.DataLoader
SPECIAL = {"pad_token": "p", "mask_token": "m", "unk_token": "u", "cls_token": "c"}


def tokenizer(kind=transformers.PreTrainedTokenizerFast, **options):
    words = ["u", "p", "m", "c", *map(str, range(60))]
    model = tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "u")
    return kind(tokenizer_object=tokenizers.Tokenizer(model), **SPECIAL | options)


COLUMNS = {
    "input_ids": lambda rng, n: [3, *(rng.randrange(64) for _ in range(n - 1))],
    "attention_mask": lambda rng, n: [1] * n,
    "token_type_ids": lambda rng, n: [rng.randrange(2) for _ in range(n)],
    "special_tokens_mask": lambda rng, n: [1] + [0] * (n - 1),
    "label": lambda rng, n: rng.randrange(3),
    "label_ids": lambda rng, n: [rng.random(), 1e300],
    "labels": lambda rng, n: [rng.randrange(64) for _ in range(rng.randint(1, n))],
    "weight": lambda rng, n: rng.random(),
    "flag": lambda rng, n: rng.random() < 0.5,
    "text": lambda rng, n: "a" * n,
}


def rows(names, length=None, count=24):
    rng = random.Random(0)
    lengths = [length or rng.randint(1, 11) for _ in range(count)]
    return [{name: COLUMNS[name](rng, n) for name in names.split()} for n in lengths]


def table(samples):
    return datasets.Dataset.from_list(samples)


def rearranged(samples):
    parts = [table(samples[:5]), table(samples[5:]).select(range(2, len(samples) - 5))]
    return datasets.concatenate_datasets(parts).shuffle(0).select([*range(20), 3, 3, 0, 1])


SOURCES = {
    "table": table,
    "torch format": lambda x: table(x).with_format("torch"),
    "rearranged": rearranged,
    "subset": lambda x: Subset(table(x), range(23, -1, -1)),
    "lists": list,
    "encodings": lambda x: list(map(transformers.BatchEncoding, x)),
    "tensors": lambda x: [{key: torch.tensor(cell) for key, cell in row.items()} for row in x],
}


class Shifting:
    def prepare_decoder_input_ids_from_labels(self, labels):
        return labels.roll(1, 1) + torch.randint(9, ())


def left():
    return tokenizer(padding_side="left")


COLLATORS = {
    "padding": (lambda: DataCollatorWithPadding(tokenizer()), "input_ids label weight flag"),
    "left": (
        lambda: DataCollatorWithPadding(left(), pad_to_multiple_of=4),
        "token_type_ids label_ids input_ids special_tokens_mask attention_mask",
    ),
    "fixed": (lambda: DataCollatorWithPadding(tokenizer(), "max_length", 13, 8), "input_ids"),
    "model's length": (
        lambda: DataCollatorWithPadding(tokenizer(model_max_length=12), "max_length"),
        "label input_ids",
    ),
    "no mask": (
        lambda: DataCollatorWithPadding(tokenizer(model_input_names=["input_ids"])),
        "input_ids",
    ),
    "tokens": (lambda: DataCollatorForTokenClassification(left()), "labels input_ids"),
    "sequences": (
        lambda: DataCollatorForSeq2Seq(tokenizer(), Shifting(), pad_to_multiple_of=3),
        "labels input_ids attention_mask",
    ),
    "fixed sequences": (
        lambda: DataCollatorForSeq2Seq(left(), None, "max_length", 12, None, -1),
        "input_ids labels",
    ),
    "no labels": (lambda: DataCollatorForSeq2Seq(tokenizer(), Shifting()), "input_ids"),
    "causal": (lambda: DataCollatorForLanguageModeling(left(), mlm=False), "input_ids"),
    "masked": (
        lambda: DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.6),
        "input_ids",
    ),
    "seeded": (
        lambda: DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.6, seed=1),
        "input_ids special_tokens_mask",
    ),
    "under Trainer": (
        lambda: RemoveColumnsCollator(DataCollatorWithPadding(tokenizer()), ["input_ids", "label"]),
        "input_ids weight label",
    ),
}


@pytest.fixture
def filled(monkeypatch):
    """Lists the batches that a substitute makes in this process. None is loaded to time it."""
    made, new = [], Filled.__new__
    monkeypatch.setattr(Filled, "__new__", lambda *given: made.append(1) or new(*given))
    monkeypatch.setattr(CollateStrategy, "is_timed", False)
    return made


def outcome(loader):
    """Return each batch or error, a draw after it, and the warnings."""
    seed_all(0)
    seen, batches = [], iter(loader)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(len(loader)):
            try:
                seen.append(next(batches))
            except Exception as error:
                seen.append(repr(error))
            seen.append(torch.rand(1))
    return seen, [str(x.message) for x in caught]


def assert_as_stock(dataset, make, size=6):
    assert_same(*(outcome(x(dataset, size, collate_fn=make())) for x in (stoker.DataLoader, Stock)))


@pytest.mark.parametrize("source", SOURCES)
def test_each_collator_is_substituted(source, filled):
    for name, (make, columns) in COLLATORS.items():
        dataset = SOURCES[source](rows(columns))
        filled.clear()
        assert_parity(lambda kind: kind(dataset, 5, True, collate_fn=make()))  # noqa: B023
        assert len(filled) >= 9, name


@pytest.mark.parametrize("source", ["table", "torch format", "rearranged", "lists"])
@pytest.mark.parametrize("collator", [default_data_collator, DefaultDataCollator()])
def test_the_default_collator(source, collator, filled):
    for columns in "input_ids text label weight flag", "label_ids input_ids":
        dataset = SOURCES[source](rows(columns, 4))
        filled.clear()
        assert_parity(lambda kind: kind(dataset, 5, True, collate_fn=collator))  # noqa: B023
        assert len(filled) >= 10


@pytest.mark.parametrize("source", ["rearranged", "lists"])
@pytest.mark.parametrize("name", ["masked", "seeded", "sequences"])
def test_workers_make_the_same_draws(source, name):
    make, columns = COLLATORS[name]
    dataset = SOURCES[source](rows(columns))
    assert_parity(lambda kind: kind(dataset, 4, True, num_workers=2, collate_fn=make()), 1)

    def dynamic(**options):
        return outcome(
            stoker.DataLoader(dataset, 4, collate_fn=make(), schedule="dynamic", **options)
        )

    assert_same(dynamic(), dynamic(compile=False))


ODD_CELLS = [None, [], [1, None], [1.5], [True], [2**63], [7] * 14, 3, 2.5, "a", [[1]], (1,)]


@pytest.mark.parametrize("name", COLLATORS)
def test_an_odd_cell_in_a_later_batch(name):
    make, columns = COLLATORS[name]
    collator = make()
    for column in columns.split():
        for cell in [*ODD_CELLS, torch.ones(2, dtype=torch.int32), torch.tensor(1.0).double()]:
            samples = rows(columns, count=4)
            samples[3][column] = cell
            assert_as_stock(samples, make if name == "seeded" else lambda: collator, 2)


@pytest.mark.parametrize("cell", [None, [], [1, None], [7] * 14])
@pytest.mark.parametrize("name", ["fixed", "sequences"])
def test_an_odd_cell_in_a_table(name, cell):
    make, columns = COLLATORS[name]
    for column in columns.split():
        samples = rows(columns)
        samples[20][column] = cell
        parts = [table(samples[:12]), table(samples[12:])]
        assert_as_stock(datasets.concatenate_datasets(parts), make)


@pytest.mark.parametrize("indices", [[1, -1], [1, 24], [1, True], [1, -25], [0, 2**70], [3]])
@pytest.mark.parametrize("source", ["table", "rearranged", "subset"])
def test_odd_indices(source, indices):
    dataset, collator = SOURCES[source](rows("input_ids")), DataCollatorWithPadding(tokenizer())
    options = {"batch_sampler": [[0, 1], indices], "collate_fn": collator}
    assert_same(outcome(stoker.DataLoader(dataset, **options)), outcome(Stock(dataset, **options)))


def test_lists_of_fixed_length_and_sliced_chunks(filled):
    pairs = datasets.List(datasets.Value("int16"), length=4)
    dataset = table(rows("input_ids", 4)).cast_column("input_ids", pairs).select(range(3, 21))
    assert_as_stock(dataset, lambda: default_data_collator)
    assert filled


def doubling(function):
    return lambda *given, **named: {"all": function(*given, **named)["input_ids"] * 2}


def replace(owner, name):
    return lambda patch, collator, _: patch.setattr(
        place := owner(collator), name, doubling(getattr(place, name))
    )


CHANGES = {
    "side": lambda _, c, __: setattr(c.tokenizer, "padding_side", "left"),
    "wrong side": lambda _, c, __: setattr(c.tokenizer, "padding_side", "up"),
    "token": lambda _, c, __: setattr(c.tokenizer, "pad_token", "c"),
    "no token": lambda _, c, __: setattr(c.tokenizer, "pad_token", None),
    "multiple": lambda _, c, __: setattr(c, "pad_to_multiple_of", 7),
    "ignored length": lambda _, c, __: setattr(c, "max_length", 7),
    "no limit": lambda _, c, __: setattr(c, "padding", "max_length"),
    "no padding": lambda _, c, __: setattr(c, "padding", False),
    "arrays": lambda _, c, __: setattr(c, "return_tensors", "np"),
    "dtype": lambda *_: torch.set_default_dtype(torch.float64),
    "format": lambda _, __, d: hasattr(d, "set_format") and d.set_format("numpy", ["input_ids"]),
    "own pad": replace(lambda c: c.tokenizer, "pad"),
    "class's pad": replace(lambda c: type(c.tokenizer), "pad"),
    "base's _pad": replace(lambda _: transformers.PreTrainedTokenizerBase, "_pad"),
    "call": replace(type, "__call__"),
}


@pytest.mark.parametrize("source", ["table", "lists"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_in_mid_epoch_is_seen_at_once(source, change):
    def run(kind):
        collator = DataCollatorWithPadding(tokenizer())
        dataset = SOURCES[source](rows("input_ids weight"))

        class Batches:
            def __len__(self):
                return 3

            def __iter__(self):
                yield [0, 1, 2]
                CHANGES[change](patch, collator, dataset)
                yield from ([3, 4, 5], [6, 7, 8])

        with pytest.MonkeyPatch.context() as patch:
            try:
                return outcome(kind(dataset, batch_sampler=Batches(), collate_fn=collator))
            finally:
                torch.set_default_dtype(torch.float32)

    assert_same(run(stoker.DataLoader), run(Stock))


@pytest.mark.parametrize("source", ["table", "torch format"])
@pytest.mark.parametrize(
    "options",
    [{}, {"padding": "longest", "pad_to_multiple_of": 8}, {"max_length": 5}, {"padding": False}],
)
def test_padding_inside_a_function(source, options, monkeypatch):
    def collate(samples):
        return split.pad(samples, return_tensors="pt", **options)

    split, made, apply = tokenizer(), [], Padding.apply
    monkeypatch.setattr(Padding, "apply", lambda *given: made.append(1) or apply(*given))
    assert_as_stock(SOURCES[source](rows("input_ids label")), lambda: collate)
    assert (len(made) >= 3) == (options not in ({"max_length": 5}, {"padding": False}))


def test_a_stream(filled):
    stream = table(rows("input_ids")).to_iterable_dataset()
    assert_parity(lambda kind: kind(stream, 4, collate_fn=COLLATORS["masked"][0]()))
    assert len(filled) >= 12


def test_subclasses_go_to_the_library(filled):
    class Collator(DataCollatorWithPadding):
        pass

    class Tokenizer(transformers.PreTrainedTokenizerFast):
        pass

    dataset = table(rows("input_ids"))
    for make in (
        lambda: Collator(tokenizer()),
        lambda: DataCollatorWithPadding(tokenizer(Tokenizer)),
    ):
        assert_as_stock(dataset, make)
        list(loader := stoker.DataLoader(dataset, 2, collate_fn=make()))
        assert "collate function is compiled" not in str(loader.explain())
    assert not filled


def test_removed_columns_are_logged_once(caplog):
    inner, logger = DataCollatorWithPadding(tokenizer()), logging.getLogger(__name__)
    collator = RemoveColumnsCollator(inner, ["input_ids"], logger, "Model")
    with caplog.at_level(logging.INFO, __name__):
        list(stoker.DataLoader(rows("input_ids text"), 4, collate_fn=collator))
    assert len(caplog.records) == 1


@pytest.mark.parametrize("source", ["table", "lists"])
def test_a_substitute_that_differs_is_reported_and_dropped(source, monkeypatch):
    dataset = SOURCES[source](rows("input_ids weight"))
    collator = DataCollatorWithPadding(tokenizer())
    loader = stoker.DataLoader(dataset, 8, collate_fn=collator)
    assert "collate function is compiled" in str(loader.explain())
    monkeypatch.setitem(cells.DTYPES, "f", torch.float64)
    with pytest.warns(stoker.StokerWarning, match="differs from the library's"):
        assert_same(list(loader), list(Stock(dataset, 8, collate_fn=collator)))
    assert "collate function is compiled" not in str(loader.explain())


@pytest.mark.parametrize(
    ("source", "collator", "options"),
    [
        ("lists", DataCollatorForLanguageModeling, {}),
        ("rearranged", DataCollatorForLanguageModeling, {}),
        ("rearranged", DataCollatorWithPadding, {"num_workers": "auto"}),
    ],
)
def test_through_trainer_and_accelerate_with_no_workers(
    source, collator, options, filled, tmp_path
):
    def batches():
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 4}
        trainer = transformers.Trainer(
            transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=64, **sizes)),
            transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[]),
            collator(tokenizer()),
            SOURCES[source](rows("input_ids text")),
        )
        return list(trainer.get_train_dataloader())

    with stoker.patch(**options):
        ours = batches()
    assert len(filled) >= 2
    assert_same(ours, batches())


@pytest.mark.parametrize("change", ["side", "token", "multiple", "no padding", "format"])
def test_auto_in_the_trainer_gives_what_workers_would(change):
    def run(workers):
        collator = DataCollatorWithPadding(tokenizer())
        dataset = rearranged(rows("input_ids weight"))
        options = {"num_workers": workers, "schedule": "dynamic", "collate_fn": collator}
        batches = iter(loader := stoker.DataLoader(dataset, 4, **options))
        CHANGES[change](None, collator, dataset)
        return list(batches), loader.stats().workers

    assert_same(run("auto"), (run(1)[0], 0))


def test_auto_reads_a_subset_in_the_trainer_as_it_was_at_iter():
    def run(workers):
        subset = Subset(Subset(table(rows("input_ids")), range(2, 22)), [*range(19, 3, -1)])
        options = {"num_workers": workers, "collate_fn": DataCollatorWithPadding(tokenizer())}
        batches = iter(loader := stoker.DataLoader(subset, 4, schedule="dynamic", **options))
        subset.indices.reverse()
        return list(batches), loader.stats().workers

    assert_same(run("auto"), (run(1)[0], 0))


@pytest.mark.parametrize("name", ["masked", "sequences"])
def test_auto_leaves_draws_and_models_to_workers(name):
    make, columns = COLLATORS[name]
    loader = stoker.DataLoader(table(rows(columns)), 4, collate_fn=make(), num_workers="auto")
    list(loader)
    assert loader.stats().workers > 0
