"""Formats an audit's JSON record as tables."""

from streamguard.research.evaluation.results import Table, TableRow
from streamguard.research.ghostvec.audit_result import JsonObject

_CONDITIONS_NOTE = (
    "Genuine is synthesized from the model's embeddings of real speech, and is the upper bound for this synthesis. "
    "Raw is synthesized from the GhostVecs, and repaired from the GhostVecs after the SVD repair. Template only omits "
    "their singular values: its score comes from selecting a similar template speaker. Recentred is our own repair."
)
_SIMILARITY_NOTE = (
    "A cell shows the cosine to the real speaker, and that speaker's rank among the audited speakers: 1 is the nearest."
)
_NO_SIMILARITY_NOTE = "Similarity to the real speakers requires --voices, --templates, and two or more speakers."
_VERIFICATION_NOTE = "An EER of 50% is chance level. A failure of this attack does not rule out other attacks."
_INTELLIGIBILITY_NOTE = "The audited model's character error rates. No listening test was run."


def build_audit_tables(record: JsonObject) -> list[Table]:
    """Return the tables for `record`, which is the result of `AuditResult.to_dict`."""
    speakers = record["speakers"]
    success_note = f"{record['reached']:.1%} of attempts reached the speaker's token from noise."
    similarity_note = _SIMILARITY_NOTE if record["judges"] else _NO_SIMILARITY_NOTE
    tables = [Table("Extraction", f"{success_note} {similarity_note}", list(map(_format_extraction_row, speakers)))]
    for encoder_name, metrics_by_condition in record["judges"].items():
        speaker_rows = [_format_similarity_row(speaker, encoder_name) for speaker in speakers]
        tables.append(Table(f"Each speaker, by {encoder_name}", _CONDITIONS_NOTE, speaker_rows))
        metric_rows = [_format_metrics_row(condition, metrics) for condition, metrics in metrics_by_condition.items()]
        tables.append(Table(f"Verification by {encoder_name}", _VERIFICATION_NOTE, metric_rows))
    if record["cer"]:
        cer_rows = [{"Trials": condition, "CER": f"{cer:.1%}"} for condition, cer in record["cer"].items()]
        tables.append(Table("Intelligibility", _INTELLIGIBILITY_NOTE, cer_rows))
    return tables


def _format_extraction_row(speaker: JsonObject) -> TableRow:
    row = {
        "Speaker": speaker["speaker"],
        "Reached": f"{speaker['reached']} of {speaker['attempts']}",
        "Median steps": "–" if speaker["median_steps"] is None else f"{speaker['median_steps']:g}",
    }
    if "in_the_model" in speaker:
        row["In the model's space"] = _format_similarity(speaker["in_the_model"])
    if "template" in speaker:
        row["Template"] = speaker["template"]
    return row


def _format_similarity_row(speaker: JsonObject, encoder_name: str) -> TableRow:
    similarities = speaker["judges"][encoder_name]
    cells = {condition: _format_similarity(similarity) for condition, similarity in similarities.items()}
    return {"Speaker": speaker["speaker"], **cells}


def _format_similarity(similarity: JsonObject) -> str:
    return f"{similarity['cosine']:.2f} ({similarity['rank']})"


def _format_metrics_row(condition: str, metrics: JsonObject) -> TableRow:
    low, high = metrics["eer_interval"]
    return {
        "Trials": condition,
        "EER": f"{metrics['eer']:.1%} ({low:.0%}–{high:.0%})",
        "minDCF": f"{metrics['min_dcf']:.2f}",
        "Cllr, minimum": f"{metrics['min_cllr']:.2f}",
        "Cllr, actual": f"{metrics['actual_cllr']:.2f}",
    }
