"""Reads the files of `torch.save` without executing code from them.

torch 2.16 refuses `weights_only=True` for the format before torch 1.6, in which GE2E's weights were published. That
format is a sequence of pickles (header, content, storage keys), followed by the data of each storage.
"""

import pickle
from collections import Counter, OrderedDict
from io import BufferedReader
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_ZIP_SIGNATURE = b"PK\x03\x04"
_LEGACY_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_ELEMENT_COUNT_BYTES = 8
_DTYPE_BY_STORAGE_CLASS = {
    "BFloat16Storage": torch.bfloat16,
    "BoolStorage": torch.bool,
    "ByteStorage": torch.uint8,
    "CharStorage": torch.int8,
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "IntStorage": torch.int32,
    "LongStorage": torch.int64,
    "ShortStorage": torch.int16,
}


def load_checkpoint(path: Path) -> Any:
    """Return the content of the file, with its tensors on the CPU.

    Raises:
        pickle.UnpicklingError: The file contains more than tensors and plain data. A corrupt file may raise any type.
    """
    with path.open("rb") as file:
        if file.peek().startswith(_ZIP_SIGNATURE):
            return torch.load(path, map_location="cpu", weights_only=True)
        return _load_legacy_checkpoint(file, path.stat().st_size)


def _load_legacy_checkpoint(file: BufferedReader, file_size: int) -> Any:
    storages: dict[str, Tensor] = {}

    def read_pickle() -> Any:
        return _TensorUnpickler(file, file_size, storages).load()

    if read_pickle() != _LEGACY_MAGIC_NUMBER:
        raise pickle.UnpicklingError(f"{file.name} was not written by torch.save")
    _format_version, _system_info, content, storage_keys = (read_pickle() for _ in range(4))
    for key in storage_keys:
        storage = storages.pop(key)
        element_count = int.from_bytes(file.read(_ELEMENT_COUNT_BYTES), "little")
        byte_count = file.readinto(storage.view(torch.uint8).numpy().data)
        if (element_count, byte_count) != (storage.numel(), storage.nbytes):
            raise pickle.UnpicklingError(f"storage {key} of {file.name} is truncated or corrupt")
    if storages:
        raise pickle.UnpicklingError(f"{file.name} has no data for {len(storages)} storages")
    return content


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of uninitialized 1-D tensors, which it adds to `storages` for the caller to fill."""

    def __init__(self, file: BufferedReader, file_size: int, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="utf-8")
        self._unclaimed_bytes, self._storages = file_size, storages

    def find_class(self, module: str, name: str) -> Any:
        # The functions are new objects, because a pickle can modify what it refers to.
        match module, name:
            case "collections", "OrderedDict":
                return OrderedDict
            case "collections", "Counter":  # In the state of VQMIVC's learning rate scheduler.
                return lambda counts: Counter(counts)
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda", _ if name in _DTYPE_BY_STORAGE_CLASS:
                return _DTYPE_BY_STORAGE_CLASS[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed in a checkpoint")

    def persistent_load(self, pid: Any) -> Tensor:
        _kind, dtype, key, _device, element_count, view_metadata = pid
        if view_metadata is not None:
            raise pickle.UnpicklingError(f"storage {key} is a view of another storage, which is unsupported")
        if key not in self._storages:
            self._unclaimed_bytes -= element_count * dtype.itemsize
            if self._unclaimed_bytes < 0:
                raise pickle.UnpicklingError(f"storage {key} is larger than the file")
            self._storages[key] = torch.empty(element_count, dtype=dtype)
        return self._storages[key]
