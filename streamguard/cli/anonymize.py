"""`streamguard anonymize`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from streamguard.cli import options
from streamguard.cli.file_commands import render_files


def anonymize(
    input_paths: options.InputPaths,
    output_path: Annotated[
        Path | None,
        Option(
            "-o", "--output", help="The output file, or a directory for several inputs. Default: NAME.anonymized.EXT."
        ),
    ] = None,
    system_source: Annotated[
        str | None,
        Option(
            "--system",
            metavar="NAME|FILE",
            help="An anonymization system listed by `streamguard presets`, or a YAML file.",
        ),
    ] = None,
    speaker_mode: Annotated[
        str | None,
        Option("--speaker", metavar="fixed|random", help="One pseudo-speaker for all files, or a random one for each."),
    ] = None,
    encoders: options.EvaluationEncoders = None,
    bit_rate: options.BitRate = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    core_count: options.CoreCount = None,
    scheduler_address: options.SchedulerAddress = None,
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Resynthesize English speech in a synthetic voice. Metadata and other sounds are removed; video is kept."""
    from streamguard.runtime.parallel import set_cpu_limit

    set_cpu_limit(core_count)  # numpy and torch size their thread pools on import.

    from streamguard.anonymize.renderer import AnonymizingRenderer
    from streamguard.config.system import DEFAULT_SYSTEM, load_system
    from streamguard.protection.output_paths import ANONYMIZED_SUFFIX, resolve_output_paths
    from streamguard.protection.renderers.factory import resolve_source

    output_paths = resolve_output_paths(input_paths, output_path, ANONYMIZED_SUFFIX)
    system = load_system(system_source or DEFAULT_SYSTEM, speaker_mode)
    encoder_sources = [resolve_source(source) for source in encoders or ()]
    render_files(
        input_paths,
        output_paths,
        partial(AnonymizingRenderer, system, encoders=encoder_sources, seed=seed, device=device),
        progress_label="Anonymizing",
        bit_rate=bit_rate,
        scheduler_address=scheduler_address,
        overwrite=overwrite,
        json_output=json_output,
    )
