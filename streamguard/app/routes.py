"""The HTTP interface between the page and the library. It is private to the page, and may change in any release."""

import mimetypes
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import FileResponse, JSONResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from streamguard.api.enrollment import ENROLLMENT_PASSAGE
from streamguard.app.comparison import compare_presets
from streamguard.app.jobs import JobQueue, Task
from streamguard.app.live import LiveController, describe_sound_system
from streamguard.app.settings import AppSettings
from streamguard.app.tasks import enroll_uploads, protect_upload
from streamguard.app.uploads import MAX_UPLOAD_BYTES, UploadStore
from streamguard.config.yaml_loader import format_validation_error
from streamguard.errors import StreamGuardError
from streamguard.protection.enrollment_audio import MAX_ENROLLMENT_S, MIN_ENROLLMENT_S
from streamguard.scoring.report import CAVEAT

STATIC_DIRECTORY = Path(__file__).with_name("static")
_MAX_JSON_BYTES = 1 << 16
_MAX_NAME_LENGTH = 1024

_SingleUploadId = Annotated[list[str], Field(min_length=1, max_length=1)]


class _ProtectRequest(BaseModel):
    kind: Literal["protect"]
    upload_ids: _SingleUploadId
    preset: str


class _CompareRequest(BaseModel):
    kind: Literal["compare"]
    upload_ids: _SingleUploadId
    presets: list[str] = Field(min_length=1)
    start_s: float | None = Field(default=None, ge=0, allow_inf_nan=False)


class _EnrollRequest(BaseModel):
    kind: Literal["enroll"]
    upload_ids: list[str] = Field(min_length=1)
    overwrite: bool = False


class _StartLiveRequest(BaseModel):
    preset: str
    microphone: str | None = Field(default=None, pattern=r"^[^\x00]*$")
    mute_on_accept: bool = False
    make_default: bool = False


class _MuteRequest(BaseModel):
    is_muted: bool


_JobRequest = _ProtectRequest | _CompareRequest | _EnrollRequest
_JOB_ADAPTER: TypeAdapter[_JobRequest] = TypeAdapter(Annotated[_JobRequest, Field(discriminator="kind")])


class Endpoints:
    """Starlette runs the coroutines on the event loop, which alone uses the queue and the uploads.

    It runs the other endpoints, which block, on a thread pool.
    """

    def __init__(self, settings: AppSettings, directory: Path, request_exit: Callable[[], None]) -> None:
        self._settings, self._request_exit = settings, request_exit
        self._uploads, self._jobs, self._live = UploadStore(directory), JobQueue(directory), LiveController(settings)

    def close(self) -> None:
        self._live.stop()
        self._jobs.close()

    def build_application(self, token: str) -> Starlette:
        mimetypes.add_type("text/javascript", ".js")  # The Windows registry may map it to text/plain.
        routes = [
            Route("/api/settings", self.get_settings),
            Route("/api/state", self.get_state),
            Route("/api/uploads", self.create_upload, methods=["POST"]),
            Route("/api/uploads/{id}", self.delete_upload, methods=["DELETE"]),
            Route("/api/jobs", self.create_job, methods=["POST"]),
            Route("/api/jobs/{id}", self.delete_job, methods=["DELETE"]),
            Route("/api/jobs/{id}/cancel", self.cancel_job, methods=["POST"]),
            Route("/api/jobs/{id}/outputs/{key}", self.get_output),
            Route("/api/live", self.get_live_state),
            Route("/api/live/devices", self.get_devices),
            Route("/api/live/start", self.start_live, methods=["POST"]),
            Route("/api/live/mute", self.mute_live, methods=["POST"]),
            Route("/api/live/stop", self.stop_live, methods=["POST"]),
            Route("/api/quit", self.quit_server, methods=["POST"]),
            Mount("/", StaticFiles(directory=STATIC_DIRECTORY, html=True)),
        ]
        expected_errors = (HTTPException, ValidationError, StreamGuardError, OSError, ClientDisconnect)
        handlers = dict.fromkeys(expected_errors, _format_error_response)
        return Starlette(routes=[Mount(f"/{token}", routes=routes)], exception_handlers=handlers)

    def get_settings(self, _: Request) -> Response:
        return JSONResponse(
            {
                "presets": self._settings.describe_presets(),
                "profile": self._settings.describe_profile(),
                "max_upload_bytes": MAX_UPLOAD_BYTES,
                "min_enrollment_s": MIN_ENROLLMENT_S,
                "max_enrollment_s": MAX_ENROLLMENT_S,
                "passage": ENROLLMENT_PASSAGE,
                "caveat": CAVEAT,
            }
        )

    async def get_state(self, _: Request) -> Response:
        recordings = [{"id": upload.id, "name": upload.name} for upload in self._uploads.list_enrollment_uploads()]
        return JSONResponse({"jobs": [job.to_dict() for job in self._jobs.list_jobs()], "recordings": recordings})

    async def create_upload(self, request: Request) -> Response:
        upload = await self._uploads.save_upload(
            request.query_params.get("name", "")[-_MAX_NAME_LENGTH:] or "recording",
            _get_content_length(request),
            request.stream(),
            is_for_enrollment=request.query_params.get("kind") == "enroll",
        )
        return JSONResponse({"id": upload.id})

    async def delete_upload(self, request: Request) -> Response:
        upload = self._uploads.get_upload(request.path_params["id"])
        if any(job.is_active and upload in job.uploads for job in self._jobs.list_jobs()):
            raise HTTPException(409, "This recording is in use. Cancel the training first.")
        self._uploads.remove_upload(upload)
        return JSONResponse({})

    async def create_job(self, request: Request) -> Response:
        job_request = _JOB_ADAPTER.validate_json(await _read_json_body(request))
        uploads = [self._uploads.get_upload(upload_id) for upload_id in job_request.upload_ids]
        job = self._jobs.submit_job(job_request.model_dump(), uploads, self._create_task(job_request))
        return JSONResponse({"id": job.id})

    async def cancel_job(self, request: Request) -> Response:
        self._jobs.cancel_job(self._jobs.get_job(request.path_params["id"]))
        return JSONResponse({})

    async def delete_job(self, request: Request) -> Response:
        """Also delete the job's input, unless another job or the list of enrollment recordings refers to it."""
        job = self._jobs.get_job(request.path_params["id"])
        self._jobs.remove_job(job)
        for upload in job.uploads:
            if not (upload.is_for_enrollment or any(upload in other.uploads for other in self._jobs.list_jobs())):
                self._uploads.remove_upload(upload)
        return JSONResponse({})

    async def get_output(self, request: Request) -> Response:
        output = self._jobs.get_job(request.path_params["id"]).outputs.get(request.path_params["key"])
        if output is None:
            raise HTTPException(404, "This result has no such file.")
        return FileResponse(output.path, filename=output.download_name)

    def get_live_state(self, _: Request) -> Response:
        return JSONResponse(self._live.get_state())

    def get_devices(self, _: Request) -> Response:
        return JSONResponse(describe_sound_system())

    async def start_live(self, request: Request) -> Response:
        options = _StartLiveRequest.model_validate_json(await _read_json_body(request))
        choice = self._settings.get_choice(options.preset, for_stream=True)
        await run_in_threadpool(self._live.start, choice, **options.model_dump(exclude={"preset"}))
        return JSONResponse({})

    async def mute_live(self, request: Request) -> Response:
        options = _MuteRequest.model_validate_json(await _read_json_body(request))
        await run_in_threadpool(self._live.set_muted, options.is_muted)
        return JSONResponse({})

    def stop_live(self, _: Request) -> Response:
        self._live.stop()
        return JSONResponse({})

    async def quit_server(self, _: Request) -> Response:
        self._request_exit()
        return JSONResponse({})

    def _create_task(self, request: _JobRequest) -> Task:
        settings = self._settings
        if isinstance(request, _ProtectRequest):
            return partial(protect_upload, settings, settings.get_choice(request.preset))
        if isinstance(request, _CompareRequest):
            choices = [settings.get_choice(name) for name in dict.fromkeys(request.presets)]
            return partial(compare_presets, settings, choices, request.start_s)
        return partial(enroll_uploads, settings, overwrite=request.overwrite)


def _get_content_length(request: Request) -> int:
    """Return the body's length. A chunked body is refused, since its length could be checked only after reading it."""
    if "transfer-encoding" in request.headers or "content-length" not in request.headers:
        raise HTTPException(411, "The request must have a Content-Length header and no Transfer-Encoding.")
    return int(request.headers["content-length"])


async def _read_json_body(request: Request) -> bytes:
    if _get_content_length(request) > _MAX_JSON_BYTES:
        raise HTTPException(413, f"The request body exceeds {_MAX_JSON_BYTES} bytes.")
    return await request.body()


async def _format_error_response(_: Request, error: Any) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse({"error": error.detail}, error.status_code)
    if isinstance(error, OSError):
        return JSONResponse({"error": error.strerror or str(error)}, 500)
    return JSONResponse(
        {"error": format_validation_error(error) if isinstance(error, ValidationError) else str(error)}, 400
    )
