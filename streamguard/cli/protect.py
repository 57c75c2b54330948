"""`streamguard protect`."""

from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from streamguard.cli import options
from streamguard.cli.file_commands import parse_bit_rate, run_file_job


def protect(
    input_paths: options.InputPaths,
    output_path: Annotated[
        Path | None,
        Option(
            "-o", "--output", help="The output file, or a directory for several inputs. Default: NAME.protected.EXT."
        ),
    ] = None,
    preset_source: Annotated[
        str | None,
        Option(
            "--preset",
            metavar="NAME|FILE",
            help="A preset listed by `streamguard presets`, or a YAML file. "
            "Default: live for the voice of your profile, and balanced for others.",
        ),
    ] = None,
    profile_path: Annotated[
        Path | None,
        Option(
            "--profile",
            metavar="FILE",
            help="Start from this profile's guard, and optimize only what is still recognized. Much faster.",
        ),
    ] = None,
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    bit_rate: options.BitRate = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    core_count: options.CoreCount = None,
    scheduler_address: options.SchedulerAddress = None,
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Write a copy of each recording that the speaker encoders no longer match to its speaker."""
    from streamguard.runtime.parallel import set_cpu_limit

    set_cpu_limit(core_count)  # numpy and torch size their thread pools on import.

    from streamguard.api.protector import Protector

    protector = Protector(
        preset_source or None,
        profile=profile_path,
        encoders=encoders or (),
        without=excluded_encoders or (),
        seed=seed,
        device=device,
        preload=False,
    )
    protect_files = partial(
        protector.protect_files,
        input_paths,
        output_path,
        overwrite=overwrite,
        bit_rate=parse_bit_rate(bit_rate),
        scheduler=scheduler_address,
    )
    run_file_job(protect_files, input_paths, progress_label="Protecting", json_output=json_output)
