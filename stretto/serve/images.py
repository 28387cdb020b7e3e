"""Images that come inside a request. The engine reads a string as a path, so no string may reach an image model."""

import base64
import io
from collections.abc import Sequence
from typing import Any

from stretto.errors import InputError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP")  # some of Pillow's other readers start programs


def decode_images(inputs: Sequence[Any], max_pixels: int) -> list[Any]:
    try:
        from PIL import Image
    except ImportError:
        raise ValueError("Images need Pillow. Install Stretto with the extra [images]") from None
    images, pixels = [], 0
    for index, url in enumerate(inputs):
        header, _, encoded = url.partition(";base64,") if isinstance(url, str) else ("", "", "")
        if not header.startswith("data:image/") or not encoded:
            raise InputError(index, "must be an inline image, such as data:image/png;base64,iVBOR...")
        try:
            image = Image.open(io.BytesIO(base64.b64decode(encoded, validate=True)), formats=FORMATS)
            pixels += image.width * image.height
            if pixels <= max_pixels:
                image.load()
        except Exception:  # a damaged file can raise nearly anything
            raise InputError(index, f"cannot be read as one of {', '.join(FORMATS)}") from None
        if pixels > max_pixels:
            raise InputError(index, f"takes the request past this server's limit of {max_pixels} pixels")
        images.append(image)
    return images
