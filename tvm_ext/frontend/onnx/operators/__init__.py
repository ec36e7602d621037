"""The converters of ONNX's operators, one file for each family."""

import importlib
import pkgutil


def register_all() -> None:
    """Importing a family registers its operators, so a new file needs no further mention."""
    for module in pkgutil.iter_modules(__path__):
        importlib.import_module(f"{__name__}.{module.name}")
