"""The options and the command class that several commands share."""

from collections import Counter
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
from typer.core import TyperCommand, TyperOption

from streamguard.runtime.device_setting import set_requested_device


class StrictCommand(TyperCommand):
    """Rejects a repeated single-valued option, of which the parser would silently keep the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(args=list(args))
        for parameter, count in Counter(parameters).items():
            if count > 1 and isinstance(parameter, TyperOption) and not (parameter.multiple or parameter.is_flag):
                ctx.fail(f"{parameter.opts[-1]} takes one value, but was given {count} times")
        return super().parse_args(ctx, args)


InputPaths = Annotated[list[Path], Argument(metavar="IN...", help="Audio or video files, or directories of them.")]
Preset = Annotated[
    str, Option("--preset", metavar="NAME|FILE", help="A preset listed by `streamguard presets`, or a YAML file.")
]
Encoders = Annotated[
    list[str] | None,
    Option(
        "--encoder",
        metavar="NAME|FILE",
        help="A speaker encoder to use in place of the preset's: a name, an ONNX file or the directory of a voice "
        "conversion model. Repeatable.",
    ),
]
EvaluationEncoders = Annotated[
    list[str] | None,
    Option("--encoder", metavar="NAME|FILE", help="A speaker encoder that scores the result. Repeatable."),
]
ExcludedEncoders = Annotated[
    list[str] | None, Option("--without", metavar="NAME", help="Exclude this speaker encoder. Repeatable.")
]
ProfilePath = Annotated[
    Path | None, Option("--profile", metavar="FILE", help="The speaker's profile. Default: the one saved by `enroll`.")
]
Device = Annotated[
    str,
    Option(
        "--device",
        metavar="auto|cpu|cuda|mps",
        callback=set_requested_device,
        help="The device on which the models run.",
    ),
]
InputDevice = Annotated[
    str | None,
    Option("--input", metavar="DEVICE", help="The microphone: all or part of a name from `streamguard devices`."),
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing output. An input is never replaced.")]
JsonOutput = Annotated[bool, Option("--json", help="Print JSON, one object per line.")]
HtmlPath = Annotated[Path | None, Option("--html", metavar="FILE", help="Also write a self-contained HTML report.")]
BitRate = Annotated[
    str | None,
    Option("--bitrate", metavar="KBIT/S", help="The bit rate of a lossy output, such as 128k. Default: the input's."),
]
Seed = Annotated[
    int, Option("--seed", min=0, help="The random seed. The same seed gives the same output on the same machine.")
]
CoreCount = Annotated[
    int | None, Option("--jobs", min=1, metavar="N", help="The number of CPU cores to use. Default: all.")
]
SchedulerAddress = Annotated[
    str | None,
    Option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster. It requires a shared file system."),
]
