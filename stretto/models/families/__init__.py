"""One file a checkpoint family. Nothing outside this package knows a family's name."""

from stretto.errors import CheckpointError
from stretto.models.config import Config
from stretto.models.families import albert, bart, bert, distilbert, gpt2, llama, t5, vit
from stretto.models.families.family import Family

FAMILIES = {
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "mistral": llama.MISTRAL,
    "qwen2": llama.QWEN2,
    "qwen3": llama.QWEN3,
    "bert": bert.BERT,
    "roberta": bert.ROBERTA,
    "xlm-roberta": bert.XLM_ROBERTA,
    "distilbert": distilbert.DISTILBERT,
    "albert": albert.ALBERT,
    "vit": vit.VIT,
    "t5": t5.T5,
    "bart": bart.BART,
    "marian": bart.MARIAN,
}


def family_of(config: Config) -> Family:
    if (model_type := config.text("model_type")) not in FAMILIES:
        known = ", ".join(FAMILIES)
        raise CheckpointError(f"Unknown architecture: model_type is {model_type!r}. Stretto implements {known}")
    return FAMILIES[model_type]
