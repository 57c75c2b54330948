"""File formats that need FFmpeg, through the optional PyAV."""
