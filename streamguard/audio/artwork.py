"""Cover art without anything but its pixels, because an image file can also hold a location or audio."""

import io
from typing import Any

from PIL import ExifTags, Image

_KEPT_INFO_KEYS = ("icc_profile", "transparency")


def sanitize_image(data: bytes, image_format: str) -> bytes | None:
    """Re-encode `data` with only its color profile and orientation, or return None if it is not `image_format`."""
    encoded = io.BytesIO()
    try:
        with Image.open(io.BytesIO(data), formats=[image_format]) as image:
            image.load()
            exif = Image.Exif()
            if orientation := image.getexif().get(ExifTags.Base.Orientation):
                exif[ExifTags.Base.Orientation] = orientation
            options: dict[str, Any] = {key: image.info[key] for key in _KEPT_INFO_KEYS if key in image.info}
            options |= {"quality": "keep"} if image.format == "JPEG" else {}
            image.info.clear()  # Pillow would write a comment from it.
            image.save(encoded, image_format, exif=exif.tobytes() if exif else b"", **options)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return None
    return encoded.getvalue()
