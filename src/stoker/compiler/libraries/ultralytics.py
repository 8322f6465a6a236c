"""The functions of ultralytics that lead to its tables and its copies of an image. Any process."""

from stoker.compiler.lazy.scope import ROUTES

ROUTES["ultralytics.data.augment"] = (
    *("Compose.__call__", "BaseTransform.__call__", "RandomHSV."),
    *("Format.__call__", "Format.apply_image", "Format._format_img"),
)
