"""Between sequences padded anywhere, as users pass them, and sequences that start at 0, as the encoders read them."""

import torch
from torch import Tensor


class Padding:
    """Nothing here waits for the device."""

    def __init__(self, mask: Tensor) -> None:
        """mask: boolean [batch, length], true at the real elements."""
        self.mask, self.lengths = mask, mask.sum(1)
        self.live = torch.arange(mask.shape[1], device=mask.device) < self.lengths[:, None]  # the mask, once aligned
        self._order = mask.sort(dim=1, descending=True, stable=True).indices

    def align(self, padded: Tensor, filler: int = 0) -> Tensor:
        """Move each row's real elements to its start, and overwrite whatever the padding held."""
        return _pick(padded, self._order, self.live, filler)

    def restore(self, aligned: Tensor) -> Tensor:
        """Move them back, with zeros at the padding."""
        return _pick(aligned, (self.mask.cumsum(1) - 1).clamp(min=0), self.mask, 0)


def _pick(x: Tensor, places: Tensor, kept: Tensor, filler: int) -> Tensor:
    shape = (*places.shape, *[1] * (x.ndim - 2))
    return x.gather(1, places.view(shape).expand_as(x)).masked_fill(~kept.view(shape), filler)
