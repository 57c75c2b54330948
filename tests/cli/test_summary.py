import pytest


def test_summary_explains_result_and_next_step(run_cli, speech_wav_path, profile_args):
    exit_code, summary, _ = run_cli("protect", speech_wav_path, *profile_args)
    expected = [
        "preset live",
        "Speaker 1 (from the profile), at 0:00",
        "1 is identical",
        "SV2TTS",
        "Predicted quality",
        "Next: Listen",
    ]
    assert (exit_code, [text for text in expected if text not in summary]) == (0, [])


@pytest.mark.parametrize(
    "arguments",
    [
        ("protect", "a.wav", "--preset", "strong", "--preset=max"),
        ("protect", "a.wav", "-o", "b.wav", "--output", "c.wav"),
        ("pipe", "--rate", "16000", "--rate", "48000"),
        ("models", "export", "ge2e", "-o", "a.onnx", "-o", "b.onnx"),
    ],
)
def test_repeated_single_valued_option_is_usage_error(run_cli, arguments):
    exit_code, _, stderr = run_cli(*arguments)
    assert (exit_code, "takes one value, but was given 2 times" in stderr) == (2, True)
