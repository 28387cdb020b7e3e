import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.engine.text import TextStream, Tokenizer
from tests.checkpoints import byte_fallback_tokenizer, byte_level_tokenizer


@pytest.fixture(scope="module", params=[byte_level_tokenizer, byte_fallback_tokenizer])
def tokenizer(request):
    built = request.param()
    built.enable_truncation(3)  # must be ignored
    return Tokenizer(built)


class Pieces:
    """A tokenizer whose tokens are their own text."""

    control_tokens = {}
    decode = "".join


def stream(tokenizer, prompt, tokens, stops=()):
    text = TextStream(tokenizer, prompt, stops)
    stopped = any(text.push(token) for token in tokens)
    text.close()
    return text.pieces, stopped


def test_a_stop_string_that_spans_tokens_is_never_shown():
    assert stream(Pieces, [], ["a", " EN", "D!"], ["END"]) == (["a", " "], True)
    assert stream(Pieces, [], ["a", " EN"], ["END"]) == (["a", " ", "EN"], False)


def test_the_earliest_stop_string_wins():
    assert stream(Pieces, [], ["xabcd"], ["c", "abcd"]) == (["x"], True)


def test_a_stop_string_in_the_prompt_does_not_count():
    assert stream(Pieces, ["E", "N"], ["D", "!"], ["END"]) == (["D", "!"], False)


def test_characters_are_never_split_and_no_space_is_lost(tokenizer):
    prompt = tokenizer.encode("a")
    pieces, _ = stream(tokenizer, prompt, tokenizer.encode("a naïve 🦊 狐")[len(prompt) :])
    assert "".join(pieces) == " naïve 🦊 狐"


@settings(max_examples=200, derandomize=True, deadline=None)
@given(*(st.text("a EN狐🦊ï\n", min_size=low, max_size=high) for low, high in [(1, 5), (0, 30), (1, 3)]))
def test_pieces_join_to_the_text_before_the_stop(tokenizer, prompt, text, stop):
    prompt_tokens, tokens = tokenizer.encode("!" + prompt), tokenizer.encode("!" + text)
    whole = tokenizer.decode(prompt_tokens + tokens)[1 + len(prompt) :]
    pieces, stopped = stream(tokenizer, prompt_tokens, tokens, [stop])
    assert ("".join(pieces), stopped) == (whole.partition(stop)[0], stop in whole)
