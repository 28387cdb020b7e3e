import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from stretto.data import LengthBuckets, mask_tokens, pack, pad, train_bpe


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.lists(st.integers(0, 20), max_size=60),
    st.integers(1, 9),
    st.integers(20, 70),
    st.integers(1, 3),
    st.integers(1, 70),
)
def test_buckets_cover_everything_within_their_limits(lengths, batch_size, max_tokens, replicas, pool):
    options = dict(max_tokens=max_tokens, replicas=replicas, pool=pool)
    ranks = [LengthBuckets(lengths, batch_size, rank=rank, **options) for rank in range(replicas)]
    assert len({len(list(rank)) for rank in ranks} | {len(ranks[0])}) == 1
    batches = [*itertools.chain(*ranks)]
    assert {*itertools.chain(*batches)} == {*range(len(lengths))}
    assert len(batches) - len({*map(tuple, batches)}) < replicas
    assert all(
        0 < len(batch) <= batch_size and len(batch) * max(lengths[at] for at in batch) <= max_tokens
        for batch in batches
    )


def test_buckets_waste_little_and_change_with_the_epoch():
    examples = [{"input_ids": [1] * length} for length in torch.randint(1, 200, (2000,)).tolist()]
    buckets = LengthBuckets([len(x["input_ids"]) for x in examples], 16)
    masks = [batch["attention_mask"] for batch in DataLoader(examples, batch_sampler=buckets, collate_fn=pad)]
    assert sum(mask.sum() for mask in masks) / sum(mask.numel() for mask in masks) > 0.98
    first = list(buckets)
    assert list(buckets) == first
    buckets.set_epoch(1)
    assert list(buckets) != first
    with pytest.raises(ValueError, match="Sequence 1 has 9 tokens, but max_tokens is 8"):
        LengthBuckets([2, 9], max_tokens=8)


def test_pad():
    batch = pad(
        [{"input_ids": [5, 6], "labels": [7], "weight": 0.5}, {"input_ids": [], "labels": [8, 9], "weight": 1.0}],
        side="left",
    )
    expected = dict(
        input_ids=[[5, 6], [0, 0]], attention_mask=[[1, 1], [0, 0]], labels=[[-100, 7], [8, 9]], weight=[0.5, 1]
    )
    assert {name: x.tolist() for name, x in batch.items()} == expected
    assert batch["input_ids"].dtype == torch.int64
    assert pad([{"inputs": torch.ones(2, 3)}, {"inputs": torch.ones(1, 3)}])["attention_mask"].tolist() == [
        [1, 1],
        [1, 0],
    ]


def test_pad_keeps_floats_that_follow_integers():
    batch = pad([{"labels": [0, 0], "input_ids": [5]}, {"labels": [0.5, 0.25], "input_ids": [5, 6]}])
    assert (batch["labels"].tolist(), batch["attention_mask"].tolist()) == ([[0, 0], [0.5, 0.25]], [[1, 0], [1, 1]])


def test_pad_masks_the_first_sequence_and_ignores_padded_labels_of_any_integer_type():
    batch = pad([{"weight": 2, "labels": torch.ones(length, dtype=torch.uint8)} for length in (1, 2)])
    assert (batch["labels"].tolist(), batch["attention_mask"].tolist()) == ([[1, -100], [1, 1]], [[1, 0], [1, 1]])


def test_pack():
    batch = pack([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}])
    assert {name: x.tolist() for name, x in batch.items()} == dict(
        input_ids=[[5, 6, 7, 8, 9]], position_ids=[[0, 1, 0, 1, 2]]
    )


def test_pack_keeps_floats():
    batch = pack([{"input_ids": [5], "weights": [1]}, {"input_ids": [7, 8], "weights": [0.5, 0.25]}])
    assert batch["weights"].tolist() == [[1, 0.5, 0.25]]


@pytest.mark.parametrize(
    ("collate", "examples", "message"),
    [
        (pad, [], "at least one example"),
        (pad, [{"inputs": [1]}, {"inputs": [1], "labels": 0}], r"Example 1 has the fields \['inputs', 'labels'\]"),
        (pad, [{"inputs": [1], "text": "a"}], "field text cannot be made a tensor"),
        (pad, [{"inputs": [[1, 2]]}, {"inputs": [[1]]}], r"inputs may differ only in length.*\[1, 2\] and \[1, 1\]"),
        (pack, [{"inputs": [1]}], "need input_ids"),
        (pack, [{"input_ids": [1, 2], "labels": 1}], "labels must be as long as input_ids"),
    ],
)
def test_bad_examples_are_named(collate, examples, message):
    with pytest.raises(ValueError, match=message):
        collate(examples)


def test_masking_follows_berts_proportions():
    tokens = torch.randint(2, 1000, (400, 500))
    tokens[:, 0] = 1
    batch = mask_tokens(
        {"input_ids": tokens, "attention_mask": (torch.arange(500) < 401).expand(400, -1)}, 0, 1000, special_tokens=[1]
    )
    chosen = batch["labels"] != -100
    assert torch.equal(batch["labels"].where(chosen, batch["input_ids"]), tokens)
    assert chosen[:, 1:401].sum() == chosen.sum()
    shown = batch["input_ids"][chosen]
    shares = [x.float().mean().item() for x in (chosen[:, 1:401], shown == 0, shown == tokens[chosen])]
    assert shares == pytest.approx([0.15, 0.8, 0.1], abs=0.008)
    assert mask_tokens({"input_ids": torch.tensor([[7]])}, 0, 9, probability=1e-9)["labels"].tolist() == [[7]]


def test_bpe_merges_and_gives_any_text_back():
    tokenizer = train_bpe(["the fox and the hound"] * 9, 270, ["<eos>"])
    assert (tokenizer.get_vocab_size(), tokenizer.token_to_id("<eos>")) == (270, 0)
    assert len(tokenizer.encode("the fox").ids) < len("the fox")
    assert tokenizer.decode(tokenizer.encode(" a naïve\r\n🦊 ").ids) == " a naïve\r\n🦊 "
