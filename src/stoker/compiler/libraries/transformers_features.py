"""The entries for calling Transformers' image processors and feature extractors. Any process."""

import logging
import sys
from typing import Any

import transformers
from transformers.feature_extraction_utils import BatchFeature

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.scope import ROUTES
from stoker.compiler.lazy.values import LazyContainer, Prepared, given, is_pending, kind_of
from stoker.compiler.memo import configured, settings
from stoker.compiler.memo.object_state import ObjectState, Rules
from stoker.compiler.memo.records import MISSING
from stoker.compiler.registry import when_imported

_IMAGE_MODELS = """Beit Bit Blip CLIP ChineseCLIP ConvNext DeiT DPT Detr EfficientNet GLPN Levit
    MobileNetV1 MobileNetV2 MobileViT Owlv2 OwlViT PoolFormer Pvt RTDetr Sam Segformer Siglip
    Siglip2 VideoMAE Vilt ViT Vivit Yolos"""
_EXTRACTORS = {
    "ASTFeatureExtractor": "audio_spectrogram_transformer",
    "SeamlessM4TFeatureExtractor": "seamless_m4t",
    "Speech2TextFeatureExtractor": "speech_to_text",
    "Wav2Vec2FeatureExtractor": "wav2vec2",
    "WhisperFeatureExtractor": "whisper",
}
_PURE = {f"{x}ImageProcessor{y}" for x in _IMAGE_MODELS.split() for y in ("", "Fast", "Pil")}
_PURE |= {*_EXTRACTORS, "SizeDict"}
_RULES = Rules(lambda x: x.__name__ in _PURE)
_WORDS = {"return_tensors", "padding", "data_format", "input_data_format"}
"""The arguments that may be text. Any other text might name a file or a URL."""


class _Processor(configured.Subject):
    logger = logging.getLogger(transformers.__name__)

    def __init__(self, processor: Any) -> None:
        # Image processors have a subclass of that name.
        self._kind: type = type(processor).__call__.__globals__.get("BatchFeature", BatchFeature)
        self._state = ObjectState(_RULES, processor, self._kind)
        self.text, self.arrays = self._state.text, self._state.arrays

    def is_current(self) -> bool:
        return self._state.is_current()

    def to_plain(self, result: Any) -> Any:
        if type(result) is not self._kind:
            raise ValueError("it is of another class")
        return vars(result)

    def from_plain(self, plain: Any) -> Any:
        result: Any = object.__new__(self._kind)
        vars(result).update(plain)
        return result


def _is_data(value: Any) -> bool:
    """Return whether an argument holds no name, and no dict, which a processor may edit."""
    value = value.items if is_pending(value, LazyContainer) else value
    if type(value) in (list, tuple):
        return all(map(_is_data, value))
    kind = kind_of(value)
    return not (issubclass(kind, (str, bytes, dict, list, tuple)) or hasattr(kind, "__fspath__"))


def _process(
    run: LazyRun, function: Any, processor: Any, /, *arguments: Any, **keywords: Any
) -> Prepared | None:
    if (found := configured.subject_for(run, function, processor, _Processor)) is None:
        return None
    if not _is_data([*arguments, *(x for name, x in keywords.items() if name not in _WORDS)]):
        return None

    def call(positional: Any, named: Any) -> Any:
        return function(processor, *positional, **named)

    site, subject = found
    result = configured.result_of(run, site, function, subject, "", call, arguments, keywords)
    return None if result is MISSING else given(result)


def _define_when_imported(module: str, name: str) -> None:
    def define(owner: Any) -> None:
        if (kind := getattr(owner, name, None)) is not None:
            configured.define_method(kind, "__call__", _process)

    when_imported(module, define)


def _versions() -> list[Any]:
    return [getattr(sys.modules.get(x), "__version__", None) for x in ("PIL", "torchvision")]


settings.add_versions("transformers", _versions)
_define_when_imported("transformers.image_processing_utils", "BaseImageProcessor")
for _name, _model in _EXTRACTORS.items():
    _define_when_imported(f"transformers.models.{_model}.feature_extraction_{_model}", _name)
    _processor = _name.replace("FeatureExtractor", "Processor.__call__")
    ROUTES[f"transformers.models.{_model}.processing_{_model}"] = (_processor,)
ROUTES["transformers.processing_utils"] = ("ProcessorMixin.__call__",)
