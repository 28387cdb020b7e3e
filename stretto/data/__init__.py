"""Batches for training: bucketing by length, padding, packing and masking, and training a BPE vocabulary."""

from stretto.data.buckets import LengthBuckets
from stretto.data.collate import mask_tokens, pack, pad
from stretto.data.vocabulary import train_bpe

__all__ = ["LengthBuckets", "mask_tokens", "pack", "pad", "train_bpe"]
