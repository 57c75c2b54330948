"""`streamguard leakage`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from streamguard.cli import display, options


def leakage(
    source_path: Annotated[
        Path,
        Option("--source", metavar="DIR", help="The original speech: one speaker, or one subdirectory per speaker."),
    ],
    target_path: Annotated[Path, Option("--target", metavar="DIR", help="Speech of the conversion's target speaker.")],
    converted_path: Annotated[
        Path,
        Option("--converted", metavar="DIR", help="The converted speech, with the source's file names or layout."),
    ],
    speaker_table_path: Annotated[
        Path | None, Option("--speakers", metavar="FILE", help="A CSV or TSV table with one row per speaker.")
    ] = None,
    group_columns: Annotated[
        list[str] | None,
        Option("--by", metavar="COLUMN", help="A column of --speakers to group by. Repeatable. Default: all."),
    ] = None,
    encoders: options.EvaluationEncoders = None,
    html_path: options.HtmlPath = None,
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Measure how much of the source speakers' identity remains in converted speech."""
    from streamguard.protection.output_paths import validate_html_path
    from streamguard.research.evaluation.plots import plot_leakage
    from streamguard.research.evaluation.results import write_html_report
    from streamguard.research.leakage.run import leakage as measure_leakage
    from streamguard.research.leakage.tables import build_leakage_tables
    from streamguard.runtime.optional_dependencies import require_extra

    if html_path:
        require_extra("the plot", "matplotlib")
        validate_html_path(html_path, overwrite=overwrite)
    results = measure_leakage(
        source_path,
        target_path,
        converted_path,
        encoders=encoders or (),
        speakers=speaker_table_path,
        by=group_columns or (),
    )
    tables = build_leakage_tables(results)
    if json_output:
        for result in results:
            display.print_json(result.as_record())
    else:
        for table in tables:
            display.print_results_table(table)
    if html_path:
        figures = {"Distributions of the cosine similarities": plot_leakage(results)}
        write_html_report(html_path, "Speaker leakage", tables, figures)
        display.print_message(f"Wrote {html_path}")
