"""The one rule by which results are compared."""

import torch


def assert_as_accurate(ours, stock, exact, factor=2):
    """Our error against float64 is at most `factor` times stock torch's in the same dtype, plus a rounding floor."""
    assert ours.shape == exact.shape
    assert ours.dtype == stock.dtype
    assert not ours.isnan().any()
    if ours.numel():
        exact = exact.to(ours.device)
        error, stock_error = ((x.to(exact) - exact).abs().max().item() for x in (ours, stock))
        # fp32 gets a few units: the GPU's exp2, division and rsqrt are each good to 2, where torch rounds exactly.
        floor = torch.finfo(ours.dtype).eps * exact.abs().max().item() * (4 if ours.dtype == torch.float32 else 1)
        assert error <= factor * stock_error + floor, f"error {error:.3g}, torch's {stock_error:.3g}, floor {floor:.3g}"
