"""The files that the page has sent. Requests refer to them by a random ID, and never by a path."""

import re
import secrets
import shutil
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path

import anyio
from starlette.exceptions import HTTPException

MAX_UPLOAD_BYTES = 4 * 10**9
_DISK_RESERVE_BYTES = 100 * 10**6
_SUFFIX_PATTERN = re.compile(r"\.[A-Za-z0-9]{1,8}\Z")


@dataclass(frozen=True)
class Upload:
    id: str
    name: str  # untrusted text, for display only
    path: Path
    is_for_enrollment: bool

    @property
    def stem(self) -> str:
        return self.name.removesuffix(self.path.suffix)


class UploadStore:
    """Call it only from the event loop."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._uploads: dict[str, Upload] = {}

    async def save_upload(
        self, name: str, byte_count: int, chunks: AsyncIterator[bytes], *, is_for_enrollment: bool
    ) -> Upload:
        """Write `chunks` to a new file as they arrive. The HTTP server ends them after `byte_count` bytes.

        Raises:
            HTTPException: `byte_count` exceeds the limit or the free disk space. Nothing has been read.
        """
        if byte_count > MAX_UPLOAD_BYTES:
            raise HTTPException(413, f"This file is larger than the limit of {MAX_UPLOAD_BYTES / 1e9:g} GB.")
        if 2 * byte_count + _DISK_RESERVE_BYTES > shutil.disk_usage(self._directory).free:
            raise HTTPException(507, "The disk has too little free space for this file and its protected copy.")
        upload_id = secrets.token_hex(8)
        suffix = _SUFFIX_PATTERN.search(name)  # It selects the output format.
        path = self._directory / f"upload-{upload_id}{suffix[0] if suffix else ''}"
        path.touch(0o600, exist_ok=False)
        try:
            async with await anyio.open_file(path, "wb") as file:
                async for chunk in chunks:
                    await file.write(chunk)
        except BaseException:
            path.unlink(missing_ok=True)
            raise
        self._uploads[upload_id] = Upload(upload_id, name, path, is_for_enrollment)
        return self._uploads[upload_id]

    def get_upload(self, upload_id: str) -> Upload:
        if upload_id not in self._uploads:
            raise HTTPException(404, "This file has been removed. Add it again.")
        return self._uploads[upload_id]

    def list_enrollment_uploads(self) -> list[Upload]:
        return [upload for upload in self._uploads.values() if upload.is_for_enrollment]

    def remove_upload(self, upload: Upload) -> None:
        upload.path.unlink(missing_ok=True)
        self._uploads.pop(upload.id, None)
