"""Run and train a model of Hugging Face's transformers on jagged batches."""

from jagged._base.optional import require

require("transformers", "huggingface", "jagged.huggingface")

from jagged.huggingface._collator import DataCollator  # noqa: E402
from jagged.huggingface._model import unpadded  # noqa: E402

__all__ = ["DataCollator", "unpadded"]
