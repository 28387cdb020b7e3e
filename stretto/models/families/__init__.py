"""One file a checkpoint family. Nothing outside this package knows a family's name."""

from stretto.errors import CheckpointError
from stretto.models.config import Config
from stretto.models.families import gpt2, llama
from stretto.models.families.family import Family

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
}


def family_of(config: Config) -> Family:
    if (model_type := config.text("model_type")) not in FAMILIES:
        raise CheckpointError(
            f"Unknown architecture: model_type is {model_type!r}. Stretto implements {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type]
