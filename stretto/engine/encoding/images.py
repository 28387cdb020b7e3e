"""From image files or Pillow images to the pixels that a checkpoint was trained on."""

import os
from typing import Any

import numpy as np
import torch

from stretto.engine.encoding.runner import Item
from stretto.errors import CheckpointError, InputError
from stretto.models.checkpoint import Files
from stretto.models.spec import Patches


class ImageReader:
    """Follows preprocessor_config.json: a resize to the model's square with no crop, a rescale and a normalisation."""

    def __init__(self, files: Files, patches: Patches, tokens: int) -> None:
        config = files.json("preprocessor_config.json")
        config = {name: value for name, value in config.items() if value is not None}
        side = patches.image_size
        if config.get("do_center_crop") or config.get("size", side) not in (side, {"height": side, "width": side}):
            raise CheckpointError(f"preprocessor_config.json asks for more than a resize to {side} x {side}")
        self._size, self._tokens, self._mode = (side, side), tokens, "L" if patches.channels == 1 else "RGB"
        self._resample = config.get("resample", 2)  # Pillow's number for bilinear
        self._rescale = config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1.0
        moments = (
            (config.get("image_mean", 0.5), config.get("image_std", 0.5))
            if config.get("do_normalize", True)
            else (0, 1)
        )
        self._mean, self._std = (torch.tensor(x, dtype=torch.float32, device="cpu").view(-1, 1, 1) for x in moments)

    def item(self, index: int, image: Any) -> Item:
        try:
            from PIL import Image, ImageOps
        except ImportError:
            raise ValueError("Images need Pillow. Install Stretto with the extra [images]") from None
        with InputError.naming(index):
            if not isinstance(image, str | os.PathLike | Image.Image):
                raise ValueError(f"must be a path or a Pillow image, not {type(image).__name__}")
            try:
                if isinstance(image, Image.Image):
                    upright = ImageOps.exif_transpose(image)
                else:
                    with Image.open(image) as opened:
                        upright = ImageOps.exif_transpose(opened)
            except (OSError, Image.DecompressionBombError) as error:
                raise ValueError(f"cannot be read as an image: {error}") from error
        if upright.mode.startswith("I;16"):  # Pillow would clip these to 255, not scale them
            upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
        pixels = np.atleast_3d(np.array(upright.convert(self._mode).resize(self._size, self._resample), np.float32))
        return Item(
            self._tokens, pixels=(torch.from_numpy(pixels).permute(2, 0, 1) * self._rescale - self._mean) / self._std
        )
