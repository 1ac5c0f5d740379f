"""A few models look their attention class up by name, in a table of their own."""

import importlib

import transformers

from longattn.hf._classes import derived

_TABLES = {
    "deepseek_ocr2": "DEEPSEEK_OCR2_SAM_VISION_ATTENTION_CLASSES",
    "gpt_neo": "GPT_NEO_ATTENTION_CLASSES",
    "unlimited_ocr": "UNLIMITED_OCR_SAM_VISION_ATTENTION_CLASSES",
}


def register(name: str) -> None:
    """Enter the class that `patch` would leave there. SAM's towers keep their own code."""
    for folder, table in _TABLES.items():
        if folder in transformers.CONFIG_MAPPING:
            module = importlib.import_module(f"transformers.models.{folder}.modeling_{folder}")
            if classes := getattr(module, table, None):
                stock = classes.get("sdpa", classes["eager"])
                classes[name] = derived(stock, "_gpt_neo") or stock
