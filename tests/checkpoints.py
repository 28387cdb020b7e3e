"""Tiny random checkpoints, written by transformers, and small tokenizers to go with them."""

import functools
import json
import shutil
from string import ascii_lowercase as LETTERS

import pytest
import tokenizers
import torch
from tokenizers import decoders, pre_tokenizers

VOCABULARY, CONTEXT = 320, 160
CORPUS = "a naïve fox and the quick brown dog ran to the END of the lane, and then they ran home again"
CONTROL_TOKENS = ["<eos>", "<turn>", "</turn>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}</turn>{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)

_GPT2 = dict(model_type="gpt2", n_embd=24, n_head=3, n_layer=2, n_positions=CONTEXT)
_LLAMA = dict(
    model_type="llama", hidden_size=32, intermediate_size=40, num_hidden_layers=2, num_attention_heads=4,
    num_key_value_heads=2, max_position_embeddings=CONTEXT,
)  # fmt: skip
_LLAMA3_ROPE = dict(
    rope_type="llama3", rope_theta=100.0, factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0,
    original_max_position_embeddings=40,
)  # fmt: skip
ARCHITECTURES = {
    "gpt2": _GPT2,
    "llama": _LLAMA | dict(rope_parameters=_LLAMA3_ROPE),
    "mistral": _LLAMA | dict(model_type="mistral", sliding_window=6),
    "qwen2": _LLAMA | dict(model_type="qwen2", use_sliding_window=True, sliding_window=5, max_window_layers=1),
    "qwen3": _LLAMA | dict(model_type="qwen3", head_dim=12, tie_word_embeddings=True),
}
_YARN = dict(rope_type="yarn", rope_theta=100.0, factor=4.0, original_max_position_embeddings=40)
VARIANTS = ARCHITECTURES | {
    "gpt2-scaled-by-depth": _GPT2 | dict(scale_attn_by_inverse_layer_idx=True, activation_function="relu"),
    "gpt2-unscaled": _GPT2 | dict(scale_attn_weights=False, tie_word_embeddings=False, n_inner=17),
    "llama-biases": _LLAMA | dict(attention_bias=True, mlp_bias=True, hidden_act="gelu"),
    "llama-linear": _LLAMA | dict(rope_parameters=dict(rope_type="linear", rope_theta=100.0, factor=2.0)),
    "llama-dynamic": _LLAMA | dict(rope_parameters=dict(rope_type="dynamic", rope_theta=100.0, factor=2.0)),
    "llama-yarn": _LLAMA | dict(rope_parameters=_YARN),
    "llama-yarn-tuned": _LLAMA | dict(rope_parameters=_YARN | dict(mscale=2.0, mscale_all_dim=1.0, truncate=False)),
}

_T5 = dict(
    model_type="t5",
    d_model=24,
    d_kv=8,
    num_heads=2,
    d_ff=40,
    num_layers=2,
    relative_attention_num_buckets=8,
    relative_attention_max_distance=12,
    decoder_start_token_id=1,
)
_BART = dict(
    model_type="bart", d_model=24, encoder_attention_heads=2, decoder_attention_heads=3, encoder_layers=1,
    decoder_layers=2, encoder_ffn_dim=40, decoder_ffn_dim=28, max_position_embeddings=CONTEXT, scale_embedding=True,
    forced_eos_token_id=None,
)  # fmt: skip
ENCODER_DECODERS = {
    "t5": _T5,
    "flan-t5": _T5 | dict(feed_forward_proj="gated-gelu", tie_word_embeddings=False, num_decoder_layers=1),
    "bart": _BART,
    "marian": _BART | dict(model_type="marian", activation_function="relu", pad_token_id=1, decoder_start_token_id=2),
}

_BERT = dict(
    hidden_size=24, num_attention_heads=3, num_hidden_layers=2, intermediate_size=40, max_position_embeddings=42
)
_BODIES = {
    "bert": _BERT,
    "roberta": _BERT | dict(type_vocab_size=1, layer_norm_eps=1e-5),
    "xlm-roberta": _BERT,
    "distilbert": dict(dim=24, n_heads=3, n_layers=2, hidden_dim=40, max_position_embeddings=42),
    "albert": _BERT | dict(embedding_size=8, num_hidden_layers=4, num_hidden_groups=2),
}
_HEADS = {"body": "", "mask": "ForMaskedLM", "classes": "ForSequenceClassification", "tags": "ForTokenClassification"}
_LABELS = dict(id2label=dict(enumerate(["O", "B-PER", "I-PER", "B-LOC", "I-LOC"])))
_VIT = _BERT | dict(model_type="vit", image_size=12, patch_size=4)
ENCODERS = {
    f"{family}-{head}": body | _LABELS | dict(model_type=family, auto=auto)
    for family, body in _BODIES.items()
    for head, auto in _HEADS.items()
} | {
    "bert-scorer": _BERT | dict(model_type="bert", auto="ForSequenceClassification", num_labels=1),
    "vit-body": _VIT | dict(auto="", qkv_bias=False),
    "vit-classes": _VIT | _LABELS | dict(auto="ForImageClassification"),
}
EVERY_VARIANT = VARIANTS | ENCODERS | {name: x | dict(auto="ForSeq2SeqLM") for name, x in ENCODER_DECODERS.items()}
WORD_PIECES = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]", *LETTERS, *(f"##{x}" for x in LETTERS), "the", "fox", ","]


def byte_level_tokenizer():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=CONTROL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([CORPUS], trainer)
    return tokenizer


def byte_fallback_tokenizer():
    """Built as Llama 2's is: spaces belong to the next word, the first is dropped, and rare characters are bytes."""
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁aenvEND!", "▁a"]
    model = tokenizers.models.BPE({piece: at for at, piece in enumerate(pieces)}, [("▁", "a")], byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@functools.cache
def peer_model(variant):
    """transformers' model, with norms and biases moved off their initial ones and zeros."""
    import transformers

    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        settings = dict(vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=None) | EVERY_VARIANT[variant]
        auto = getattr(transformers, f"AutoModel{settings.pop('auto', 'ForCausalLM')}")
        model = auto.from_config(transformers.AutoConfig.for_model(**settings)).eval()
        if variant == "flan-t5":  # transformers ties every new T5, but Flan's published head is its own
            model.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.lm_head.weight))
        if variant == "bart":
            model.final_logits_bias.normal_(std=0.2)
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(torch.randn_like(parameter) * 0.2)
    return model


def peer_tokens(model, prompt, count, **options):
    ids = torch.tensor([prompt])
    options = dict(max_new_tokens=count, do_sample=False, pad_token_id=0) | options
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[
        0, 1 if model.config.is_encoder_decoder else len(prompt) :
    ].tolist()


def random_prompts(*lengths):
    return [torch.randint(3, VOCABULARY, (length,)).tolist() for length in lengths]


def edit_json(file, **changes):
    """A change to ... removes the setting."""
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in values.items() if value is not ...}))


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """Gives the folder of a variant. It is shared: use `own_checkpoint` to change one."""

    @functools.cache
    def write(variant="llama"):
        folder = tmp_path_factory.mktemp(variant)
        peer_model(variant).save_pretrained(folder)
        if variant in ENCODERS:
            (folder / "vocab.txt").write_text("".join(f"{piece}\n" for piece in WORD_PIECES))
            return folder
        byte_level_tokenizer().save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
        return folder

    return write


@pytest.fixture
def own_checkpoint(checkpoint, tmp_path):
    return lambda variant="llama": shutil.copytree(checkpoint(variant), tmp_path / variant)
