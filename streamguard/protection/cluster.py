"""Runs `protect_files` on a Dask cluster whose workers share one file system."""

import threading
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from streamguard.errors import StreamGuardError, UsageError
from streamguard.protection.file_result import FileResult
from streamguard.protection.files import FileOptions, RendererFactory, protect_files
from streamguard.protection.renderers.base import Renderer
from streamguard.runtime.parallel import set_cpu_limit

_GROUP_SIZE_BYTES, _MAX_GROUP_FILE_COUNT = 4 << 20, 8  # Short files are grouped so that they share batches.
_CONNECT_TIMEOUT_S = 10
_renderer_lock = threading.Lock()
_renderer_cache: dict[str, Renderer[Any]] = {}


def protect_on_cluster(
    address: str,
    output_paths: dict[Path, Path],
    renderer_factory: RendererFactory,
    options: FileOptions,
    progress: Callable[[float], None],
) -> Generator[FileResult, None, None]:
    """Like `protect_files`, on the scheduler at `address`. Results are yielded in order of completion.

    `renderer_factory` must be picklable and use absolute paths. Dask reassigns the task of a lost worker; the new
    worker skips the files that have a completion record and resumes the rest.

    Raises:
        UsageError: The `cluster` extra is not installed.
        StreamGuardError: The scheduler is unreachable, or the connection to it is lost.
    """
    try:
        from distributed import Client, KilledWorker, as_completed
    except ImportError as error:
        raise UsageError("--scheduler requires the cluster extra: pip install distributed") from error
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError) as error:
        raise StreamGuardError(f"no Dask scheduler is reachable at {address}") from error
    with client:
        options = replace(options, use_completion_records=True)
        cached_factory = partial(_get_or_create_renderer, client.id, renderer_factory)
        groups_by_future = {}
        for group in _group_files(output_paths):
            absolute_paths = {path.absolute(): output_path.absolute() for path, output_path in group.items()}
            task = partial(_protect_group, absolute_paths, cached_factory, options)
            groups_by_future[client.submit(task, pure=False)] = group
        for future in as_completed(groups_by_future, loop=client.loop):
            group = groups_by_future.pop(future)
            try:
                results = future.result()
            except KilledWorker:
                failure = StreamGuardError(f"every worker that processed {', '.join(map(str, group))} died")
                results = [FileResult(*paths, error=failure) for paths in group.items()]
            except CancelledError as error:
                raise StreamGuardError(f"the connection to the scheduler at {address} was lost") from error
            progress(len(group))
            for (input_path, output_path), result in zip(group.items(), results, strict=True):
                yield replace(result, input_path=input_path, output_path=output_path)


def _group_files(output_paths: dict[Path, Path]) -> Iterator[dict[Path, Path]]:
    group, size_bytes = {}, 0
    for input_path, output_path in output_paths.items():
        group[input_path] = output_path
        with suppress(OSError):  # The worker reports an unreadable file.
            size_bytes += input_path.stat().st_size
        if size_bytes >= _GROUP_SIZE_BYTES or len(group) == _MAX_GROUP_FILE_COUNT:
            yield group
            group, size_bytes = {}, 0
    if group:
        yield group


def _protect_group(
    output_paths: dict[Path, Path], renderer_factory: RendererFactory, options: FileOptions
) -> list[FileResult]:
    from distributed import get_worker

    set_cpu_limit(get_worker().state.nthreads)
    return list(protect_files(output_paths, renderer_factory, options))


def _get_or_create_renderer(client_id: str, renderer_factory: RendererFactory) -> Renderer[Any]:
    """Return this worker's renderer for the client. Only the most recent client's renderer is cached."""
    with _renderer_lock:
        if client_id not in _renderer_cache:
            _renderer_cache.clear()
            _renderer_cache[client_id] = renderer_factory()
        return _renderer_cache[client_id]
