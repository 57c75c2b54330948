"""`streamguard bench`."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

from typer import Option

from streamguard.cli import display, options
from streamguard.errors import DeviceError, UsageError
from streamguard.plugin.errors import PluginError

if TYPE_CHECKING:
    from streamguard.streaming.latency import GuardBenchmark

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")
_HEADINGS = ("preset", "Hz", "block", "latency", "median", "99%", "99.9%", "worst", "RTF", "MB")
_PLUGIN_KEYS = ("latency_ms", "median_ms", "p99_ms", "p999_ms", "worst_ms", "rtf")
_Result = TypeVar("_Result")


def bench(
    block_count: Annotated[
        int, Option("--blocks", min=100, max=1_000_000, help="The number of blocks to time for each row.")
    ] = 3000,
    plot_path: Annotated[
        Path | None, Option("--plot", metavar="FILE", help="Also plot the times, as .png, .svg or .pdf.")
    ] = None,
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Measure the latency and CPU load of the live presets and the plug-in, and the microphone-to-app delay."""
    from streamguard.streaming.latency import (
        benchmark_guard,
        build_base_plugin,
        list_benchmark_cases,
        list_live_presets,
    )
    from streamguard.streaming.live.round_trip import measure_microphone_to_app_ms, measure_round_trip_ms

    if plot_path:
        _validate_plot_path(plot_path, overwrite=overwrite)
    cases, preset_names = list_benchmark_cases(), list_live_presets()
    results, plugin_results = [], []
    with display.show_progress("Timing", 2 * len(cases)) as advance:
        for case in cases:  # Before the build, whose memory would count as the guard's.
            results.append(benchmark_guard(*case, block_count))
            advance(1)
        plugins = _run_optional("The plug-in", lambda: {name: build_base_plugin(name) for name in preset_names})
        if plugins:
            for case in cases:
                plugin_results.append(benchmark_guard(*case, block_count, plugins[case[0]]))
                advance(1)
    round_trip_ms = _run_optional("The round trip", measure_round_trip_ms)
    delays_ms = _run_optional(
        "The microphone-to-app delay", lambda: {name: measure_microphone_to_app_ms(name) for name in preset_names}
    )
    if json_output:
        for result, plugin_result in zip_longest(results, plugin_results):
            measurements = {
                "round_trip_ms": round_trip_ms,
                "microphone_to_app_ms": delays_ms and delays_ms[result.preset],
                "plugin": plugin_result and {key: plugin_result.to_dict()[key] for key in _PLUGIN_KEYS},
            }
            display.print_json(result.to_dict() | measurements)
    else:
        display.print_table(_HEADINGS, map(_format_row, results))
        if plugin_results:
            display.print_result("As an LV2 plug-in:")
            display.print_table(_HEADINGS[:-1], (_format_row(result)[:-1] for result in plugin_results))
        display.print_result("Times are in ms, on one thread. Latency is algorithmic: the sound system adds its own.")
        if round_trip_ms is not None:
            display.print_result(f"The round trip through a loopback device adds {round_trip_ms:.0f} ms.")
        for name, delay_ms in (delays_ms or {}).items():
            display.print_result(f"Microphone to app with {name}: {delay_ms:.0f} ms, plus the sound card's delay.")
    if plot_path:
        _write_plot(results, plot_path)


def _run_optional(subject: str, function: Callable[[], _Result]) -> _Result | None:
    """Return the result of `function`, or say why this computer cannot measure `subject` and return None."""
    try:
        return function()
    except (DeviceError, PluginError) as error:
        display.print_message(f"{subject} was not measured: {error}")
        return None


def _validate_plot_path(path: Path, *, overwrite: bool) -> None:
    from streamguard.protection.output_paths import validate_output_path

    validate_output_path(path, [], overwrite=overwrite)
    if path.suffix.lower() not in _PLOT_SUFFIXES:
        raise UsageError(f"--plot must end in .png, .svg or .pdf, got {path}")
    if not find_spec("matplotlib"):
        raise UsageError("--plot requires matplotlib: pip install matplotlib")


def _format_row(result: "GuardBenchmark") -> list[str]:
    block_times_ms = (result.median_ms, result.p99_ms, result.p999_ms, result.max_ms)
    return [
        result.preset,
        str(result.sample_rate),
        str(result.block_size),
        f"{result.latency_ms:.1f}",
        *(f"{time_ms:.2f}" for time_ms in block_times_ms),
        f"{result.rtf:.3f}",
        f"{result.memory_mb:.0f}",
    ]


def _write_plot(results: list["GuardBenchmark"], path: Path) -> None:
    from matplotlib.figure import Figure

    from streamguard.runtime.atomic_write import write_atomically

    figure = Figure((8, 6), layout="constrained")
    axes = figure.subplots()
    rows = [f"{result.preset}, {result.sample_rate / 1000:g} kHz, {result.block_size} samples" for result in results]
    axes.semilogx([result.median_ms for result in results], rows, "o", label="median")
    axes.semilogx([result.p999_ms for result in results], rows, "s", label="99.9th percentile")
    axes.semilogx([result.max_ms for result in results], rows, "x", label="worst")
    axes.semilogx([result.block_ms for result in results], rows, "k|", label="time available")
    axes.set_xlabel("Time for one block (ms)")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=4)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format=path.suffix[1:].lower())
