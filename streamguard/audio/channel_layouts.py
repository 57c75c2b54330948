"""Channel layouts, written as FFmpeg's channel names joined by "+". An empty layout is unspecified."""

from collections.abc import Iterable

# In the order of the bits of a WAV channel mask.
_CHANNEL_NAMES = (
    *("FL", "FR", "FC", "LFE", "BL", "BR", "FLC", "FRC", "BC", "SL", "SR"),
    *("TC", "TFL", "TFC", "TFR", "TBL", "TBC", "TBR"),
)
_MIN_CHANNEL_COUNT = 3  # Players treat one or two channels alike in every layout.


def format_layout(channel_names: Iterable[str]) -> str:
    """Return the layout of a track with these channels, which is empty if one has no speaker position."""
    names = list(channel_names)
    return "+".join(names) if len(names) >= _MIN_CHANNEL_COUNT and set(names) <= set(_CHANNEL_NAMES) else ""


def convert_mask_to_layout(channel_mask: int, channel_count: int) -> str:
    """Return the layout of a WAV channel mask, which is empty unless it has `channel_count` channels."""
    names = [name for bit_index, name in enumerate(_CHANNEL_NAMES) if channel_mask >> bit_index & 1]
    return format_layout(names) if len(names) == channel_count else ""


def convert_layout_to_mask(layout: str) -> int:
    """Return the WAV channel mask of a non-empty layout."""
    return sum(1 << _CHANNEL_NAMES.index(name) for name in layout.split("+"))
