"""`streamguard evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from streamguard.cli import display, options


def evaluate(
    corpus_path: Annotated[
        Path,
        Option("--corpus", metavar="DIR", help="LibriSpeech, VCTK, one subdirectory per speaker, or a manifest."),
    ],
    output_directory: Annotated[
        Path, Option("-o", "--output", metavar="DIR", help="The directory for audio and results.")
    ] = Path("evaluation"),
    split: Annotated[
        str | None, Option("--split", metavar="NAME", help="The split of a manifest that has several. Default: eval.")
    ] = None,
    speakers: Annotated[
        list[str] | None, Option("--speaker", metavar="NAME", help="A speaker to evaluate. Repeatable. Default: all.")
    ] = None,
    max_trials: Annotated[
        int, Option("--trials", min=1, metavar="N", help="The maximum number of trials per speaker.")
    ] = 8,
    presets: Annotated[
        list[str] | None,
        Option("--preset", metavar="NAME|FILE", help="A preset to evaluate. Repeatable. Default: balanced."),
    ] = None,
    encoders: options.Encoders = None,
    excluded_encoders: options.ExcludedEncoders = None,
    profile_directory: Annotated[
        Path | None,
        Option("--profiles", metavar="DIR", help="Use the SPEAKER.sgp files here instead of enrolling each speaker."),
    ] = None,
    renders_files: Annotated[
        bool,
        Option("--as-files", help="Apply a guard preset as `protect --profile` does, and not as a stream."),
    ] = False,
    evaluation_encoders: Annotated[
        list[str] | None,
        Option(
            "--judge",
            metavar="NAME|FILE",
            help="A speaker encoder that scores the result. Repeatable. Default: the target encoders.",
        ),
    ] = None,
    channels: Annotated[
        list[str] | None,
        Option(
            "--channel",
            metavar="NAME",
            help="A codec or other processing to apply before scoring. Repeatable. Default: direct.",
        ),
    ] = None,
    cloners: Annotated[
        list[str] | None,
        Option(
            "--cloner",
            metavar="NAME|DIR|MODULE:CALLABLE",
            help="A voice conversion model: adain-vc, vqmivc, ge2e-vc, knn or your own. Repeatable.",
        ),
    ] = None,
    reference_durations_s: Annotated[
        list[int] | None,
        Option(
            "--reference-seconds",
            min=1,
            metavar="N",
            help="The duration of each cloner reference, joined from trials. Repeatable. Default: one trial.",
        ),
    ] = None,
    purifier_corpus_path: Annotated[
        Path | None,
        Option(
            "--purifier-corpus",
            metavar="DIR",
            help="Other speakers, to train the channel purify on. Default: the split train of --corpus.",
        ),
    ] = None,
    purifier_profile_directory: Annotated[
        Path | None,
        Option(
            "--purifier-profiles",
            metavar="DIR",
            help="For a live preset, train on the speakers with a SPEAKER.sgp here. Default: use the base guard.",
        ),
    ] = None,
    purifier_duration_s: Annotated[
        int, Option("--purifier-seconds", min=10, metavar="N", help="The maximum duration of the purifier's speech.")
    ] = 1200,
    purifier_step_count: Annotated[
        int, Option("--purifier-steps", min=1, metavar="N", help="The number of the purifier's training steps.")
    ] = 2000,
    asr_mos_metrics: Annotated[
        bool,
        Option("--listening", help="Also compute DNSMOS, ASR error rates and mel-cepstral distortion, which are slow."),
    ] = False,
    noise_control: Annotated[
        bool, Option("--noise-control/--no-noise-control", help="Compare with white noise of equal PESQ.")
    ] = True,
    seed: Annotated[
        int, Option("--seed", min=0, help="The random seed for the optimizer and for each clone's source utterance.")
    ] = 0,
    device: options.Device = "auto",
    json_output: options.JsonOutput = False,
) -> None:
    """Evaluate presets on a corpus, against speaker encoders, channels and cloners. Run it again to resume."""
    from streamguard.research.evaluation.purifier.dataset import PurifierConfig
    from streamguard.research.evaluation.run import EvaluationConfig, run_evaluation

    config = EvaluationConfig(
        corpus_path,
        output_directory,
        split=split,
        speakers=speakers or (),
        max_trials=max_trials,
        presets=presets or (),
        encoders=encoders or (),
        excluded_encoders=excluded_encoders or (),
        profile_directory=profile_directory,
        renders_files=renders_files,
        evaluation_encoders=evaluation_encoders or (),
        channels=channels or (),
        cloners=cloners or (),
        reference_durations_s=reference_durations_s or (),
        purifier=PurifierConfig(
            purifier_corpus_path, purifier_profile_directory, purifier_duration_s, purifier_step_count
        ),
        asr_mos_metrics=asr_mos_metrics,
        noise_control=noise_control,
        seed=seed,
        device=device,
    )
    tables, written_paths = run_evaluation(config)
    for table in tables:
        if json_output:
            display.print_json(table.to_dict())
        else:
            display.print_results_table(table)
    display.print_message(f"Wrote {', '.join(map(str, written_paths))}")
