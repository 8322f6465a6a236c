"""The cache keeps what tokenizers and other processors give, and sees each change to them."""

import functools
import random

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from comparing import hits_with_torchs_results
from PIL import Image
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors, trainers

import stoker
from stoker.compiler.libraries import tokenizers_layout
from stoker.compiler.memo import configured

pytestmark = pytest.mark.usefixtures("keeps_all")
WORDS = ["the", "a", "red", "old", "Quiet", "garden", "roof", "river", "rivers", "light", "stone"]
TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "##s", *map(str.lower, WORDS[:8]), "stone"]
TOKENS += [f"unused{i}" for i in range(80)]
PADDED = {"max_length": 12, "padding": "max_length", "truncation": True}


def vocabulary(tokens=TOKENS):
    return {token: at for at, token in enumerate(tokens)}


def native():
    tokenizer = tokenizers.Tokenizer(models.WordPiece(vocabulary(), unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    return tokenizer


def fast(backend=native, **options):
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend(), pad_token="[PAD]", mask_token="[MASK]", **options
    )


class Texts:
    def __init__(self, make_tokenizer, read):
        rng = random.Random(0)
        self.texts = [" ".join(rng.choices(WORDS, k=3 + i)) + " [MASK]" for i in range(12)]
        self.texts = np.array(self.texts, object)
        self.tokenizer, self.read = make_tokenizer(), read

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return self.read(self.tokenizer, self.texts[index])


def texts(read, make_tokenizer=fast):
    return functools.partial(Texts, make_tokenizer, read)


def backend_settings(dataset):
    backend = dataset.tokenizer.backend_tokenizer
    return backend.truncation, backend.padding, backend.encode_special_tokens


def whole(tokenizer, text):
    return tokenizer(text, return_tensors="pt", **PADDED)


def fields(tokenizer, text):
    encoded = tokenizer(text, return_tensors="pt", **PADDED)
    return encoded["input_ids"].flatten(), encoded.attention_mask[0], encoded.word_ids()


def edited(tokenizer, text):
    encoded = tokenizer(text)
    encoded["input_ids"].append(random.randrange(9))
    encoded["labels"] = encoded.input_ids
    encoded.input_ids[0] += 1
    return encoded, {**encoded}, encoded[0].tokens, "labels" in encoded


def alternating(tokenizer, text):
    short = tokenizer(text, max_length=5, truncation=True, split_special_tokens=True)
    if len(text) % 2:
        return short, tokenizer.backend_tokenizer.encode(text)
    return short, tokenizer.encode(text, max_length=30, padding="max_length")


def overflowing(tokenizer, text):
    options = {"return_overflowing_tokens": True, "return_offsets_mapping": True, "stride": 1}
    options |= {"max_length": 9, "truncation": "only_second", "padding": True}
    return tokenizer("the red", text, return_tensors="np", **options)


def words(tokenizer, text):
    return tokenizer(text=text.split(), text_target=["a", "roof"], is_split_into_words=True)


def missing(tokenizer, text):
    try:
        return tokenizer(text)["labels"]
    except KeyError as error:
        return str(error)


@pytest.mark.parametrize("read", [whole, fields, edited, alternating, overflowing, words, missing])
def test_a_hit_gives_what_the_call_would_and_leaves_the_same_settings(read):
    assert hits_with_torchs_results(texts(read), observe=backend_settings) >= 16


def test_workers_share_the_records():
    assert hits_with_torchs_results(texts(whole), num_workers=2) >= 12


def swap_two_words(backend):
    tokens = [{"red": "old", "old": "red"}.get(x, x) for x in TOKENS]
    backend.model = models.WordPiece(vocabulary(tokens), unk_token="[UNK]")


def retrain(backend):
    trainer = trainers.WordPieceTrainer(special_tokens=TOKENS[:5], show_progress=False)
    backend.train_from_iterator(["a"], trainer)


def patch_method(tokenizer):
    encode = tokenizer._encode_plus
    tokenizer._encode_plus = lambda text, **options: encode(text[::-1], **options)


CHANGES = {
    "added token": lambda x: x.add_tokens(["light"]),
    "added token that the model has": lambda x: x.add_tokens(["river"]),
    "flags of a token": lambda x: x.add_tokens([AddedToken("[MASK]", single_word=True)]),
    "padding side": lambda x: setattr(x, "padding_side", "left"),
    "truncation side": lambda x: setattr(x, "truncation_side", "left"),
    "pad token": lambda x: setattr(x, "pad_token", "[UNK]"),
    "input names": lambda x: x.model_input_names.append("token_type_ids"),
    "special tokens are split": lambda x: setattr(x, "split_special_tokens", True),
    "normalizer": lambda x: setattr(x._tokenizer, "normalizer", normalizers.Replace("a", "e")),
    "normalizer's option": lambda x: setattr(x._tokenizer.normalizer, "lowercase", False),
    "post-processor": lambda x: setattr(x._tokenizer, "post_processor", processors.ByteLevel()),
    "model's option": lambda x: setattr(x._tokenizer.model, "max_input_chars_per_word", 3),
    "model": lambda x: swap_two_words(x._tokenizer),
    "training": lambda x: retrain(x._tokenizer),
    "method": patch_method,
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_sees_a_change(name):
    changes = {4: lambda dataset: CHANGES[name](dataset.tokenizer)}
    assert hits_with_torchs_results(texts(whole), changes, backend_settings, epochs=2)


@pytest.mark.parametrize("seed", range(6))
def test_changes_within_and_between_epochs(seed):
    rng = random.Random(seed)
    names = rng.sample([x for x in CHANGES if x != "method"], 3)
    changes = {
        at: lambda dataset, name=name: CHANGES[name](dataset.tokenizer)
        for at, name in zip(rng.sample(range(4, 12), 3), names, strict=True)
    }
    read = rng.choice([whole, fields, edited, alternating])
    assert hits_with_torchs_results(texts(read), changes, backend_settings, epochs=4)


def flattened(tokenizer, text):
    encoded = tokenizer(text, return_tensors="pt", return_token_type_ids=True, **PADDED)
    first = encoded.input_ids[0, 1:] if "input_ids" in encoded else None
    return {key: value.flatten() for key, value in encoded.items()}, first, {**encoded}


def listed(tokenizer, text):
    ids = torch.tensor(tokenizer("a roof", text, **PADDED)["input_ids"])
    others = tokenizer.encode(text, return_tensors="np", **PADDED)
    ids[0] = random.randrange(9)
    return ids, others


def branching(tokenizer, text):
    if len(text) % 2:
        return len(tokenizer.encode(text, max_length=9, truncation=True))
    return len(tokenizer(text, **PADDED)["attention_mask"])


def ragged(tokenizer, text):
    return tokenizer(text, return_tensors="pt", max_length=12, truncation=True)["input_ids"]


@pytest.fixture
def only_whole_batches(monkeypatch):
    """Leave the hits to the vectorised strategy."""
    monkeypatch.setattr(configured, "subject_for", lambda *_: None)


@pytest.mark.usefixtures("only_whole_batches")
def test_explain_shows_the_call_as_cached():
    explanation = stoker.DataLoader(texts(listed)(), 4, cache_bytes="auto").explain(profile=True)
    assert {line.mode for line in explanation.lines if line.step} == {"cached"}


@pytest.mark.usefixtures("only_whole_batches")
@pytest.mark.parametrize("read", [flattened, listed, branching, ragged])
def test_a_whole_batch_is_looked_up_at_once(read):
    collate = list if read is ragged else None
    assert hits_with_torchs_results(texts(read), (), backend_settings, collate_fn=collate) >= 24


@pytest.mark.usefixtures("only_whole_batches")
@pytest.mark.parametrize("name", CHANGES)
def test_the_next_batch_sees_a_change(name):
    changes = {4: lambda dataset: CHANGES[name](dataset.tokenizer)}
    make = texts(flattened)
    assert hits_with_torchs_results(make, changes, backend_settings, 2, collate_fn=None) >= 4


@pytest.mark.usefixtures("only_whole_batches")
def test_get_finds_an_encoding_by_its_number():
    def read(tokenizer, text):
        return tokenizer(text, **PADDED).get(0) is None

    hits_with_torchs_results(texts(read), (), backend_settings, collate_fn=None)


def test_a_batch_that_is_given_up_leaves_the_backend_as_it_was():
    def read(tokenizer, text):
        if len(text) % 2:
            return len(tokenizer.encode(text, **PADDED))
        return len(tokenizer.backend_tokenizer.encode(text).ids)

    hits_with_torchs_results(texts(read), (), backend_settings, collate_fn=None)


def test_a_method_that_is_replaced_on_the_class_is_called(monkeypatch):
    kind = type(fast())
    convert = kind._convert_encoding

    def without_mask(self, **options):
        return convert(self, **options | {"return_attention_mask": False})

    def make():
        monkeypatch.setattr(kind, "_convert_encoding", convert)
        return Texts(fast, whole)

    changes = {4: lambda _: monkeypatch.setattr(kind, "_convert_encoding", without_mask)}
    assert hits_with_torchs_results(make, changes)


class Reversing(transformers.PreTrainedTokenizerFast):
    def _encode_plus(self, text, **options):
        return super()._encode_plus(text[:: random.choice([1, -1])], **options)


class Dropping:
    def pre_tokenize(self, text):
        text.split(lambda _, part: part.split(random.choice("ae"), "removed"))


def subclass():
    return Reversing(tokenizer_object=native(), pad_token="[PAD]")


def with_python_step():
    tokenizer = fast()
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.PreTokenizer.custom(Dropping())
    return tokenizer


def with_dropout():
    model = models.BPE(vocabulary(["[PAD]", "t", "h", "th"]), [("t", "h")], dropout=1.0)
    return fast(lambda: tokenizers.Tokenizer(model))


@pytest.mark.parametrize("make_tokenizer", [subclass, with_python_step, with_dropout])
def test_a_tokenizer_that_may_draw_is_not_cached(make_tokenizer, monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    assert not hits_with_torchs_results(texts(whole, make_tokenizer))


def test_the_message_about_a_long_text_is_logged_at_the_same_batch_in_a_second_run(tmp_path):
    make = texts(lambda tokenizer, text: tokenizer(text), lambda: fast(model_max_length=17))
    assert hits_with_torchs_results(make, cache_dir=tmp_path)
    assert hits_with_torchs_results(make, epochs=1, cache_dir=tmp_path) >= 8


def test_a_call_that_warns_does_so_each_time():
    def read(tokenizer, text):
        return tokenizer(text, padding=True, max_length=9)

    assert not hits_with_torchs_results(texts(read))


def test_the_librarys_own_tokenizer_is_cached_with_its_padding():
    changes = {
        4: lambda x: x.tokenizer.enable_padding(length=20),
        8: lambda x: retrain(x.tokenizer),
    }
    make = texts(lambda tokenizer, text: tokenizer.encode(text, "a roof"), native)
    assert hits_with_torchs_results(make, changes, epochs=4) >= 8


def test_added_tokens_may_lag_behind_a_normalizer_that_was_edited():
    def make_tokenizer():
        tokenizer = fast()
        tokenizer.add_tokens(["LIGHT"])
        return tokenizer

    def assign_again(dataset):
        backend = dataset.tokenizer.backend_tokenizer
        backend.normalizer = backend.normalizer

    changes = {4: lambda x: CHANGES["normalizer's option"](x.tokenizer), 7: assign_again}
    assert hits_with_torchs_results(texts(whole, make_tokenizer), changes, epochs=4) >= 4


TRAINERS = {
    models.BPE: trainers.BpeTrainer,
    models.WordPiece: trainers.WordPieceTrainer,
    models.WordLevel: trainers.WordLevelTrainer,
    models.Unigram: trainers.UnigramTrainer,
}


@pytest.fixture
def unknown_release(monkeypatch):
    """Pretend to a release whose memory must not be read."""
    monkeypatch.setattr(tokenizers, "__version__", "0.230.0")
    monkeypatch.delattr(tokenizers_layout, "ctypes")


@pytest.mark.usefixtures("unknown_release")
@pytest.mark.parametrize("name", ["model", "model's option", "training"])
@pytest.mark.parametrize(("read", "collate"), [(whole, list), (flattened, None)])
def test_an_unknown_release_is_watched_through_its_public_state(name, read, collate):
    changes = {4: lambda dataset: CHANGES[name](dataset.tokenizer)}
    assert hits_with_torchs_results(texts(read), changes, epochs=2, collate_fn=collate)


@pytest.mark.parametrize("is_known", [True, False])
@pytest.mark.parametrize("kind", TRAINERS)
def test_training_is_seen_though_it_changes_only_two_tokens(kind, is_known, monkeypatch, request):
    if not is_known:
        request.getfixturevalue("unknown_release")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    letters = [chr(0x4E00 + at) for at in range(200)]
    corpus = [x for at, x in enumerate(letters) for _ in range(1 + at)]

    def train(tokenizer, specials):
        trainer = TRAINERS[kind](special_tokens=specials, show_progress=False)
        tokenizer.train_from_iterator(corpus, trainer)

    def make():
        tokenizer = tokenizers.Tokenizer(kind())
        tokenizer.add_special_tokens(["<a>", "<b>"])
        train(tokenizer, ["<a>", "<b>"])
        return Media(tokenizer, lambda x, text: x.encode(text).ids, letters[50:62])

    def swap_two_letters(dataset):
        corpus[:] = [x.translate({0x4E33: 0x4E34, 0x4E34: 0x4E33}) for x in corpus]
        train(dataset.processor, ["<a>", "<b>"])

    assert hits_with_torchs_results(make, {4: swap_two_letters, 8: swap_two_letters}) >= 4


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.add_tokens(["red"]),
        lambda x: setattr(x, "padding_side", "left"),
        lambda x: x._token_to_id.update(A=9),
    ],
)
def test_a_tokenizer_in_python_is_cached_until_it_changes(tmp_path, change):
    path = tmp_path / "vocab.txt"
    path.write_text("\n".join(["<cls>", "<pad>", "<eos>", "<unk>", "<mask>", *"ABC", *TOKENS[6:]]))
    make = texts(whole, lambda: transformers.EsmTokenizer(str(path)))
    assert hits_with_torchs_results(make, {4: lambda x: change(x.tokenizer)}) >= 4


def test_pairs_that_log_their_truncation_go_on_logging():
    def read(tokenizer, text):
        return tokenizer(text, text, **PADDED)

    assert not hits_with_torchs_results(texts(read, transformers.ByT5Tokenizer))


class Media:
    def __init__(self, processor, read, items):
        self.processor, self.read, self.items = processor, read, items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return self.read(self.processor, self.items[index])


def sounds(read, **options):
    waves = [*np.random.default_rng(0).normal(size=(8, 800)).astype("f4")]
    return Media(transformers.WhisperFeatureExtractor(chunk_length=1, **options), read, waves)


def features(extractor, wave):
    values = extractor(wave, sampling_rate=16000, return_tensors="pt").input_features
    return values.add_(torch.rand(1))


@pytest.mark.parametrize(
    "change",
    [
        lambda x: setattr(x.processor, "padding_value", 1.0),
        lambda x: x.processor.mel_filters[:9].fill(1),
        lambda x: x.items[0].fill(1),
    ],
)
def test_a_feature_extractor_is_cached_until_it_or_the_sound_changes(change):
    assert hits_with_torchs_results(lambda: sounds(features), {3: change}, epochs=4) >= 8


def test_an_extractor_that_draws_or_logs_is_not_cached():
    assert not hits_with_torchs_results(lambda: sounds(features, dither=0.1))
    assert not hits_with_torchs_results(lambda: sounds(lambda extract, wave: extract(wave)))


@pytest.mark.parametrize("name", ["ViTImageProcessor", "CLIPImageProcessor"])
def test_an_image_processor_is_cached_until_it_or_the_file_changes(tmp_path, name):
    paths = [tmp_path / f"{i}.png" for i in range(8)]

    def write(path, seed):
        Image.fromarray(np.random.default_rng(seed).integers(0, 255, (40, 30, 3), "u1")).save(path)

    def read(processor, path):
        return processor(images=Image.open(path).convert("RGB"), return_tensors="pt")

    def make():
        for seed, path in enumerate(paths):
            write(path, seed)
        size = {"height": 16, "width": 16}
        return Media(getattr(transformers, name)(size=size, crop_size=size), read, paths)

    changes = {3: lambda _: write(paths[0], 9), 5: lambda x: setattr(x.processor.size, "width", 20)}
    assert hits_with_torchs_results(make, changes, epochs=4) >= 8


def test_a_hit_of_an_image_processor_resizes_nothing(tmp_path, monkeypatch):
    Image.new("RGB", (40, 30), "red").save(path := tmp_path / "red.jpg")
    calls, interpolate = [], torch.nn.functional.interpolate

    def counted(*arguments, **options):
        calls.append(options)
        return interpolate(*arguments, **options)

    def read(processor, path):
        return processor(Image.open(path).convert("RGB"))["pixel_values"][0]

    for module in "torchvision.transforms.v2.functional._geometry", "torch.nn.functional":
        monkeypatch.setattr(f"{module}.interpolate", counted)
    hits_with_torchs_results(lambda: Media(transformers.ViTImageProcessor(), read, [path] * 4))
    assert len(calls) == 3 * 4 + 1
