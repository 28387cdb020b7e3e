from collections.abc import Iterable, Sequence

import tokenizers
from tokenizers import decoders, pre_tokenizers, processors


def train_bpe(texts: Iterable[str], vocab_size: int, special_tokens: Sequence[str] = ()) -> tokenizers.Tokenizer:
    """A byte-level BPE tokenizer, which gives back any text exactly. The special tokens get the first ids.

    The vocabulary is smaller than `vocab_size` if the texts run out of pairs to merge.
    """
    if isinstance(texts, str):
        texts = [texts]
    if vocab_size < (least := 256 + len(special_tokens)):
        raise ValueError(f"vocab_size must be at least {least}, for the bytes and the special tokens, not {vocab_size}")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    # A special token that stands for a word takes the space before it, as a word's token does.
    specials = [tokenizers.AddedToken(token, special=True, lstrip="mask" in token.lower()) for token in special_tokens]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer
