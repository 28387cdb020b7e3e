"""Dropout for other kernels to fuse. No mask is stored: backward computes it again from the same seed."""

from stretto.kernels.dropout.seed import check_dropout, draw_seed

__all__ = ["check_dropout", "draw_seed"]
