"""`streamguard audit-asr`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from streamguard.cli import display, options


def audit_asr(
    model: Annotated[
        str, Argument(help="An encoder-decoder ASR model: its directory, or its name on the Hugging Face Hub.")
    ],
    reference_corpus: Annotated[
        Path | None,
        Option("--voices", metavar="DIR", help="Reference audio of the model's speakers, one subdirectory each."),
    ] = None,
    template_corpus: Annotated[
        Path | None, Option("--templates", metavar="DIR", help="Speech of at least 20 other speakers.")
    ] = None,
    output_directory: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The directory for the extracted voices.")
    ] = Path("audit"),
    speakers: Annotated[
        list[str] | None, Option("--speaker", metavar="NAME", help="A speaker to audit. Repeatable. Default: all.")
    ] = None,
    speaker_token_pattern: Annotated[
        str | None,
        Option(
            "--speaker-tokens",
            metavar="REGEX",
            help="Matches a speaker token, and captures the name. The default matches <speaker-19> and [spk_19].",
        ),
    ] = None,
    run_count: Annotated[
        int, Option("--attempts", min=2, max=1000, metavar="N", help="The number of GhostVec runs per speaker.")
    ] = 20,
    encoders: options.EvaluationEncoders = None,
    device: options.Device = "auto",
    html_path: options.HtmlPath = None,
    overwrite: options.Overwrite = False,
    json_output: options.JsonOutput = False,
) -> None:
    """Test whether voices can be extracted from an ASR model that predicts speaker tokens. Run it again to resume."""
    from streamguard.protection.output_paths import validate_html_path
    from streamguard.research.evaluation.plots import plot_embeddings
    from streamguard.research.evaluation.results import write_html_report
    from streamguard.research.ghostvec.asr_model import SPEAKER_TOKEN_PATTERN
    from streamguard.research.ghostvec.run import AuditConfig, run_audit
    from streamguard.research.ghostvec.tables import build_audit_tables

    if html_path:
        validate_html_path(html_path, overwrite=overwrite)
    config = AuditConfig(
        model,
        output_directory,
        reference_corpus=reference_corpus,
        template_corpus=template_corpus,
        speakers=speakers or (),
        speaker_token_pattern=speaker_token_pattern or SPEAKER_TOKEN_PATTERN,
        run_count=run_count,
        evaluation_encoders=encoders or (),
        device=device,
    )
    result = run_audit(config)
    record = result.to_dict()
    if json_output:
        display.print_json(record)
    else:
        for table in build_audit_tables(record):
            display.print_results_table(table)
    if html_path:
        figures = {"The embeddings, by t-SNE": plot_embeddings(result.get_plot_embeddings())}
        write_html_report(html_path, f"GhostVec audit of {model}", build_audit_tables(record), figures)
        display.print_message(f"Wrote {html_path}")
