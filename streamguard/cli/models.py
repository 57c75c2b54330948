"""`streamguard models` and its subcommands."""

import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from streamguard.cli import display, options
from streamguard.cli.exit_codes import ExitCode
from streamguard.cli.options import StrictCommand
from streamguard.errors import UsageError

app = typer.Typer(help="List, download, export, calibrate and remove models.")

_EncoderArgument = Annotated[
    str, typer.Argument(metavar="NAME|FILE", help="A name from `streamguard models list`, or a model file.")
]


@app.callback(invoke_without_command=True)
def run_default_subcommand(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        list_models()


@app.command("list", cls=StrictCommand)
def list_models() -> None:
    """List the known speaker encoders, and whether each has been downloaded."""
    from streamguard.encoders.config import load_catalog
    from streamguard.runtime import model_store

    rows = []
    for name, config in load_catalog().items():
        download_state, megabytes = "built in", ""
        if config.source:
            download_state = "yes" if model_store.get_weights_path(name, config.source).exists() else "no"
            megabytes = f"{config.source.megabytes:g}"
        rows.append([name, download_state, megabytes, config.license, config.used_by])
    display.print_table(["encoder", "fetched", "MB", "licence", "used by"], rows)
    directory = model_store.get_models_directory()
    display.print_result(f"Models are stored in {directory}. Set STREAMGUARD_MODELS to use another directory.")


@app.command("fetch", cls=StrictCommand)
def fetch_models(
    names: Annotated[
        list[str] | None,
        typer.Argument(
            help="Encoders and anonymization systems. Default: the encoders of the default preset and, if the "
            "anonymize extra is installed, the default system."
        ),
    ] = None,
) -> None:
    """Download, export and calibrate models now, so that later runs need no network and start faster."""
    from streamguard.anonymize.model_downloads import fetch_system_models
    from streamguard.audio.vad import VAD_MODELS
    from streamguard.config.preset import DEFAULT_LIVE_PRESET, load_preset
    from streamguard.config.system import DEFAULT_EVALUATION_ENCODERS, DEFAULT_SYSTEM, is_system_source, load_system
    from streamguard.encoders.loading import load_encoders
    from streamguard.runtime import model_store
    from streamguard.runtime.asr_weights import fetch_asr_weights
    from streamguard.streaming.latency import benchmark_guard

    names = names or [*load_preset().encoders, *([DEFAULT_SYSTEM] if find_spec("transformers") else [])]
    systems = [load_system(name) for name in names if is_system_source(name)]
    encoder_names = [name for name in names if not is_system_source(name)]
    encoders, unavailable_encoders = load_encoders(encoder_names or DEFAULT_EVALUATION_ENCODERS)
    for encoder in encoders:
        display.print_result(f"{encoder.name}: {encoder.calibration}")
    for cause in unavailable_encoders.values():
        display.print_error(cause)
    for name, source in VAD_MODELS.items():
        model_store.fetch_weights(name, source)
    benchmark_guard(DEFAULT_LIVE_PRESET, 16_000, block_size=128, block_count=1)  # Compiles and caches the kernels.
    asr_weights = fetch_asr_weights()
    for system in systems:
        display.print_result(f"{system.name}: {', '.join(fetch_system_models(system)) or 'needs no model'}")
    if unavailable_encoders or not asr_weights:
        raise typer.Exit(ExitCode.FAILURE)


@app.command("export", cls=StrictCommand)
def export_encoder(
    encoder_source: _EncoderArgument,
    output_path: Annotated[
        Path | None, typer.Option("-o", "--output", help="The output file. Default: NAME.waveform.onnx.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Export an encoder as one ONNX graph from 16 kHz waveforms of any length to embeddings."""
    from streamguard.encoders.loading import load_encoder
    from streamguard.protection.output_paths import validate_output_path
    from streamguard.runtime.atomic_write import write_atomically

    output_path = output_path or Path(f"{Path(encoder_source).stem}.waveform.onnx")
    validate_output_path(output_path, [Path(encoder_source)], overwrite=overwrite)
    onnx_path = load_encoder(encoder_source).onnx_path
    assert onnx_path  # Only an in-memory torch module has none.
    with write_atomically(output_path) as temporary_path:
        shutil.copyfile(onnx_path, temporary_path)
    display.print_result(f"Wrote {output_path}")


@app.command("calibrate", cls=StrictCommand)
def calibrate_encoder(
    encoder_source: _EncoderArgument,
    corpus_directory: Annotated[
        Path, typer.Option("--corpus", metavar="DIR", help="Real speech, with one subdirectory per speaker.")
    ],
) -> None:
    """Compute and save an encoder's decision threshold from your own corpus."""
    from streamguard.encoders.calibration import calibrate_on_directory
    from streamguard.encoders.loading import load_encoder

    encoder = load_encoder(encoder_source)
    display.print_result(f"{encoder.name}: {calibrate_on_directory(encoder, corpus_directory)}")


@app.command("remove", cls=StrictCommand)
def remove_models(
    names: Annotated[
        list[str],
        typer.Argument(help="The models to remove. `files` removes what was derived from your own model files."),
    ],
) -> None:
    """Delete models' weights, exports and calibrations from the models directory."""
    from streamguard.anonymize.piper_vits import VITS_NAME
    from streamguard.audio.vad import VAD_MODELS
    from streamguard.encoders.config import load_catalog
    from streamguard.runtime import model_store
    from streamguard.runtime.asr_weights import ASR_MODEL_NAME

    known_names = [*load_catalog(), *VAD_MODELS, ASR_MODEL_NAME, VITS_NAME, model_store.USER_EXPORTS_DIRECTORY_NAME]
    if unknown_names := [name for name in names if name not in known_names]:
        raise UsageError(f"cannot remove {', '.join(unknown_names)}: choose from {', '.join(known_names)}")
    for name in names:
        display.print_result(f"Removed {name}" if model_store.remove_model(name) else f"{name} was not there")
