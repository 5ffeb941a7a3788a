"""Decodes TFDS's images, with Pillow."""

import io

import numpy as np

from ..._common.dtypes import Array

# Those that TensorFlow decodes. Pillow's other readers never see the bytes.
_FORMATS = ("PNG", "JPEG", "GIF", "BMP", "WEBP")
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}


def can_decode(dtype: str, shape: tuple[int, ...]) -> bool:
    """Pillow would drop the low byte of a 16-bit image that has several channels."""
    if len(shape) not in (2, 3):
        return False
    channels = _channels(shape)
    if dtype == "uint8":
        return channels == -1 or channels in _MODES
    return dtype in ("uint16", "float32") and channels == 1


def decode(content: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    """Raises `ValueError` if `content` is no image. Of `shape`, it heeds only the rank and the channels."""
    try:
        from PIL import Image, UnidentifiedImageError
    except ImportError as error:
        raise ImportError(
            'decoding images needs Pillow: install "tensorpack-rs[images]", or pass decode_images=False'
        ) from error

    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        image.load()
    except UnidentifiedImageError:
        raise ValueError("it is no PNG or JPEG image") from None
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"the image does not decode: {error}") from None

    is_16_bit = image.mode.startswith("I")
    if dtype == "float32":
        if image.mode != "RGBA":
            raise ValueError(f"an image of floats is stored as RGBA, not as {image.mode}")
        pixels = np.array(image).view("<f4")
    elif dtype == "uint16" and is_16_bit:
        pixels = np.array(image).astype(np.uint16)
    elif dtype == "uint16":
        # As in TensorFlow, white stays white.
        pixels = np.array(image.convert("L")).astype(np.uint16) * np.uint16(257)
    else:
        if is_16_bit:
            image = Image.fromarray((np.array(image) >> 8).astype(np.uint8))
        own_mode = image.mode if image.mode in _MODES.values() else "RGB"
        mode = _MODES.get(_channels(shape), own_mode)
        pixels = np.array(image if image.mode == mode else image.convert(mode))
    if len(shape) == 2:
        return pixels.reshape(image.height, image.width)
    return pixels.reshape(image.height, image.width, -1)


def _channels(shape: tuple[int, ...]) -> int:
    return shape[2] if len(shape) == 3 else 1
