"""The chunk results of an array in progress, in bounded memory. A file's results are in its `Workspace`."""

import io
import tempfile
import threading
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Generic

import numpy as np

from streamguard.errors import StreamGuardError
from streamguard.protection.renderers.base import ResultT
from streamguard.scoring.reference import CleanReference

_MAX_MEMORY_BYTES = 128 << 20


@dataclass(frozen=True)
class _SpilledResult:
    reference: CleanReference
    offset: int
    byte_count: int


class ResultStore(Generic[ResultT]):
    """Holds results in memory up to 128 MB of arrays, and the arrays of further results in a temporary file.

    The file is owner-only and is deleted on `close`. It never holds a `CleanReference`, which identifies the speaker.
    """

    def __init__(self, result_type: type[ResultT]) -> None:
        self._result_type = result_type
        self._entries: list[ResultT | _SpilledResult] = []
        self._array_bytes = 0
        self._file: IO[bytes] | None = None
        self._file_lock = threading.Lock()

    def append(self, result: ResultT) -> None:
        """Add the next chunk's result. Raises `StreamGuardError` if the temporary file cannot be written."""
        arrays: dict[str, Any] = result.to_arrays()
        self._array_bytes += sum(array.nbytes for array in arrays.values())
        if not arrays or self._array_bytes <= _MAX_MEMORY_BYTES:
            self._entries.append(result)
            return
        archive = io.BytesIO()
        np.savez(archive, **arrays)
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            offset = self._file.seek(0, io.SEEK_END)
            self._entries.append(_SpilledResult(result.reference, offset, self._file.write(archive.getbuffer())))
            self._file.flush()
        except OSError as error:
            raise StreamGuardError(
                f"cannot write chunk results to the temporary directory (TMPDIR): {error}"
            ) from error

    def load(self, chunk_index: int) -> ResultT:
        """Return the result at `chunk_index`. Several threads may call it once all results are appended."""
        entry = self._entries[chunk_index]
        if not isinstance(entry, _SpilledResult):
            return entry
        assert self._file
        with self._file_lock:
            self._file.seek(entry.offset)
            content = self._file.read(entry.byte_count)
        with np.load(io.BytesIO(content)) as archive:
            return self._result_type.from_arrays(entry.reference, dict(archive))

    def close(self) -> None:
        if self._file:
            with suppress(OSError):  # After a failed write, closing tries to flush again.
                self._file.close()
