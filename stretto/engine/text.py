"""Between text and token ids."""

from collections.abc import Sequence

import tokenizers

from stretto.errors import CheckpointError
from stretto.models.checkpoint import Files

CONTEXT_TOKENS = 4  # decoded ahead of the new ones, since a token's text can depend on what precedes it
INCOMPLETE = "\ufffd"  # what the first bytes of a character decode to


def find_tokenizer(files: Files) -> "Tokenizer | None":
    """The publisher's tokenizer.json or, failing that, the WordPiece tokenizer that a vocab.txt stands for."""
    for name in ("tokenizer.json", "vocab.txt"):
        if name in files:
            try:
                return Tokenizer(
                    tokenizers.Tokenizer.from_str(_word_piece(files) if name == "vocab.txt" else files.text(name))
                )
            except Exception as error:  # tokenizers raises nothing narrower
                raise CheckpointError(f"{name} cannot be read: {error}") from error
    return None


def _word_piece(files: Files) -> str:
    vocabulary, config, added = (
        files.text("vocab.txt"),
        files.json("tokenizer_config.json"),
        files.json("added_tokens.json"),
    )
    if "Japanese" in str(config.get("tokenizer_class")):
        raise ValueError(f"Stretto does not implement {config['tokenizer_class']}")
    built = tokenizers.BertWordPieceTokenizer(
        {piece: token for token, piece in enumerate(vocabulary.removesuffix("\n").split("\n"))},
        lowercase=config.get("do_lower_case", True),
        strip_accents=config.get("strip_accents"),
        handle_chinese_chars=config.get("tokenize_chinese_chars", True),
    )
    built.add_tokens(sorted(added, key=added.__getitem__))
    return built.to_str()


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """Clears the padding and truncation that a file may ask for."""
        self.backend = backend
        self.backend.no_padding()
        self.backend.no_truncation()
        added = self.backend.get_added_tokens_decoder()
        self.control_tokens: dict[int, str] = {token: entry.content for token, entry in added.items() if entry.special}

    def encode(self, text: str) -> list[int]:
        return self.backend.encode_batch_fast([text])[0].ids  # unlike encode, this releases the GIL

    def decode(self, tokens: Sequence[int]) -> str:
        return self.backend.decode(tokens, skip_special_tokens=True)


class TextStream:
    """Turns new tokens into pieces of text. It holds back half a character, and what may become a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.pieces: list[str] = []
        self._tokenizer, self._stops = tokenizer, stops
        self._held = ""  # whole characters that are not yet released
        self._window: list[int] = []  # the latest tokens
        self._decoded = 0  # characters of the window's text that are accounted for
        self._restart(prompt[-CONTEXT_TOKENS:])

    def push(self, token: int) -> bool:
        """Add a token. True if it completes a stop string, which is then left out along with all that follows it."""
        if token in self._tokenizer.control_tokens:
            return self._tokenizer.control_tokens[token] in self._stops
        self._window.append(token)
        text = self._tokenizer.decode(self._window)
        whole = text.rstrip(INCOMPLETE)
        self._held += whole[self._decoded :]
        self._decoded = max(self._decoded, len(whole))
        if whole == text and len(self._window) > 2 * CONTEXT_TOKENS:
            self._restart(self._window[-CONTEXT_TOKENS:])

        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self._release(min(found))
            self._held, self._window = "", []
            return True
        held = self._held
        doubtful = (at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops))
        self._release(next(doubtful, len(held)) if self._stops else len(held))
        return False

    def close(self) -> None:
        self._held += self._tokenizer.decode(self._window)[self._decoded :]
        self._window = []
        self._release(len(self._held))

    def _restart(self, context: Sequence[int]) -> None:
        """Decode from `context` on, less any leading tokens that hold only the end of a character."""
        self._window = list(context)
        while (text := self._tokenizer.decode(self._window)).startswith(INCOMPLETE):
            del self._window[0]
        self._decoded = len(text.rstrip(INCOMPLETE))

    def _release(self, characters: int) -> None:
        if characters:
            self.pieces.append(self._held[:characters])
            self._held = self._held[characters:]
