"""The page's jobs, end to end in Chromium.

All tests share one browser and one server. Since that uses a sound server, they run with the streaming tests.
"""

import http.server
import io
import re
import threading
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

import streamguard
from streamguard.audio.arrays import compute_waveform_correlation, resample
from streamguard.config.profile import load_profile
from streamguard.runtime.model_store import get_models_directory
from streamguard.scoring.quality import compute_loudness_lufs
from tests.app.conftest import encode_audio
from tests.support.app_process import AppProcess
from tests.support.browser import check_layout, drop_files, open_browser_page, visit_app
from tests.support.polling import wait_until
from tests.support.sound_server import SAMPLE_RATE, SoundServer, is_installed

expect = pytest.importorskip("playwright.sync_api").expect

MARKUP_NAME = "<img src=x onerror=\"document.title=1\"> Zoë & 'co'.wav"
# Renders 1 s of the player on two ramps that differ by 0.01. The second is added and selected during playback.
RENDER_SWITCH_SCRIPT = """async () => {
    const { ComparisonPlayer } = await import("./player.js");
    const context = new OfflineAudioContext(1, 16000, 16000);
    const createRamp = (offset) => {
        const buffer = context.createBuffer(1, 16000, 16000);
        buffer.copyToChannel(Float32Array.from({ length: 16000 }, (_, index) => offset + index / 16000), 0);
        return buffer;
    };
    const player = new ComparisonPlayer(context);
    player.selectClip("first");
    player.addClip("first", createRamp(0));
    player.play();
    context.suspend(0.2).then(() => (player.addClip("second", createRamp(0.01)), context.resume()));
    context.suspend(0.6).then(() => (player.selectClip("second"), context.resume()));
    return [...(await context.startRendering()).getChannelData(0)];
}"""
# Records the gain node of every source that starts, so that a test can read which clip is audible.
OBSERVE_SOURCES_SCRIPT = """() => {
    window.sourceGains = [];
    const { connect } = AudioNode.prototype;
    AudioBufferSourceNode.prototype.connect = function (gain) {
        window.sourceGains.push(gain.gain);
        return connect.call(this, gain);
    };
}"""


@pytest.fixture(scope="module")
def blank_page(tmp_path_factory, speech):
    """The browser's microphone loops `speech`."""
    path = tmp_path_factory.mktemp("microphone") / "speech.wav"
    soundfile.write(path, speech, 16_000)
    with open_browser_page("--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={path}") as page:
        yield page


@pytest.fixture(scope="module")
def sound_server():
    """None if PulseAudio is not installed."""
    with SoundServer("pulseaudio") if is_installed("pulseaudio") else nullcontext() as server:
        yield server


@pytest.fixture(scope="module")
def app(blank_page, sound_server, tmp_path_factory, preset_args):
    models_directory = tmp_path_factory.mktemp("models")
    for path in get_models_directory().iterdir():
        if path.name != "wavlm":  # The tests need one unavailable encoder.
            (models_directory / path.name).symlink_to(path)
    env = {"STREAMGUARD_MODELS": str(models_directory)} | (sound_server.server_env if sound_server else {})
    with AppProcess(tmp_path_factory.mktemp("app"), "--no-browser", *preset_args, env=env) as app:
        yield app
    assert "Traceback" not in app.stderr


@pytest.fixture
def page(blank_page, app):
    with visit_app(blank_page, app) as page:
        yield page
    app.clear_state()
    app.profile_path.unlink(missing_ok=True)
    assert app.list_private_files() == []


def protect_on_page(page, preset, name, content):
    """Drop a file, and return its card."""
    page.locator("#protect-preset").select_option(preset)
    drop_files(page, {name: content})
    card = page.locator("#protect-jobs .card").filter(has=page.get_by_role("heading", name=name, exact=True))
    card.wait_for()
    return card


def download_file(page, start_download):
    with page.expect_download() as download_info:
        start_download()
    return download_info.value.suggested_filename, Path(download_info.value.path()).read_bytes()


def press_tab_until_focused(page, locator):
    for _ in range(40):
        page.keyboard.press("Tab")
        if locator.evaluate("(element) => element === document.activeElement"):
            return
    pytest.fail(f"the Tab key does not reach {locator}")


def test_file_is_protected_and_downloaded_by_keyboard(page, speech_wav_path):
    check_layout(page, "protect-empty")
    press_tab_until_focused(page, page.get_by_role("button", name="Choose files"))
    with page.expect_file_chooser() as chooser_info:
        page.keyboard.press("Enter")
    chooser_info.value.set_files(speech_wav_path)
    card = page.locator("#protect-jobs .card")
    expect(card.locator(".headline")).to_contain_text("Protected against the recognizers below, and only those")
    expect(card.locator(".coverage")).to_contain_text(
        [re.compile("Protected against.*ge2e.*SV2TTS"), "may still convince a listener"]
    )
    expect(card.locator(".advice")).to_contain_text("publish this copy and no other")
    expect(page.locator("#announcement")).to_contain_text("talk.wav: Protected")
    assert card.locator("audio").evaluate("async (audio) => (await audio.play(), audio.pause(), audio.duration)") == 3
    check_layout(page, "protect-protected")

    press_tab_until_focused(page, card.get_by_role("link", name="Download the protected file"))
    name, content = download_file(page, lambda: page.keyboard.press("Enter"))
    assert name == "talk.protected.wav"
    audio, sample_rate = soundfile.read(io.BytesIO(content), dtype="float32")
    assert streamguard.check(audio, sample_rate, voice=speech_wav_path, encoders=["ge2e"]).fully_protected


def test_recognized_file_is_not_offered_as_protected(page, speech, other_speech):
    silence = np.zeros(16_000, np.float32)
    content = encode_audio(np.concatenate([speech[:80_000], silence, other_speech[:80_000]]), file_format="FLAC")
    card = protect_on_page(page, "weak", "interview.flac", content)
    expect(card.locator(".headline")).to_have_text("Not protected: a voice is still recognized")
    expect(card.locator(".speaker h4")).to_have_text(["Speaker 1", "Speaker 2"])
    expect(card.locator(".ranges")).to_have_text([re.compile("recognized at 0:00–"), re.compile("at 0:0[2-6]–0:1")])
    first_bar, second_bar = (
        timeline.locator(".bad").first.bounding_box() for timeline in card.locator(".timeline").all()
    )
    assert first_bar["x"] + first_bar["width"] / 2 < second_bar["x"]
    expect(card.locator(".advice")).to_contain_text("Do not publish it")
    expect(card.locator(".good")).to_have_count(0)
    expect(card.get_by_role("link")).to_have_count(0)

    card.get_by_text("I need this file anyway").click()
    check_layout(page, "protect-recognized")
    assert download_file(page, card.get_by_role("link").click)[0] == "interview.NOT-PROTECTED.flac"


def test_unverified_and_partly_covered_files_are_labeled(page, speech, speech_wav):
    partial_card = protect_on_page(page, "partial", "partial.wav", speech_wav)
    short_card = protect_on_page(page, "quick", "short.wav", encode_audio(speech[:32_000]))
    silent_card = protect_on_page(page, "weak", "silent.wav", encode_audio(np.zeros(16_000)))
    expect(partial_card.locator(".headline")).to_contain_text("Partly protected")
    expect(partial_card.locator(".speaker .coverage")).to_contain_text(["Protected against", "Not covered"])
    assert download_file(page, partial_card.get_by_role("link").click)[0] == "partial.partly-protected.wav"
    expect(short_card.locator(".headline")).to_contain_text("could not be checked")
    expect(silent_card.locator(".headline")).to_contain_text("no speech was found")
    expect(silent_card.locator("details a")).to_have_text("silent.UNVERIFIED.wav")
    for card in (short_card, silent_card):
        expect(card.locator(".good")).to_have_count(0)
        expect(card.get_by_role("link")).to_have_count(0)
    check_layout(page, "protect-unverified")


def test_bad_files_get_errors_with_their_names_as_text(page, app, speech_wav):
    drop_files(page, {MARKUP_NAME: b"not audio" * 100, "truncated.wav": speech_wav[:5000], "e" * 200: b""})
    errors = page.locator("#protect-jobs .notice.bad")
    expect(errors).to_have_count(3)
    expect(errors.filter(has_text=f"“{MARKUP_NAME}” cannot be read")).to_have_count(1)
    expect(errors.filter(has_text="the file is empty")).to_have_count(1)
    expect(page.get_by_role("heading", name=MARKUP_NAME)).to_be_visible()
    expect(page.locator("main img, #protect-jobs a")).to_have_count(0)
    assert str(app.private_root) not in page.content()
    check_layout(page, "protect-failed")

    page.locator("#protect-jobs").get_by_role("button", name="Remove").first.click()
    expect(errors).to_have_count(2)
    assert len(app.list_private_files()) == 2


def test_oversized_file_is_refused_before_upload(page, app, tmp_path):
    with (tmp_path / "huge.wav").open("wb") as file:
        file.truncate(4 * 10**9 + 1)  # A sparse file.
    expect(page.locator("#protect-drop")).to_contain_text("Up to 4 GB")
    page.locator("#protect-drop input").set_input_files(tmp_path / "huge.wav")
    expect(page.locator("#protect-view .uploads")).to_contain_text("larger than the limit of 4 GB")
    check_layout(page, "protect-oversized")
    assert app.list_private_files() == []


def test_jobs_survive_reload_and_can_be_cancelled_and_retried(page, speech_wav):
    running_card = protect_on_page(page, "endless", "running.wav", speech_wav)
    skipped_card = protect_on_page(page, "endless", "skipped.wav", speech_wav)
    queued_card = protect_on_page(page, "weak", "queued.wav", speech_wav)
    wait_until(lambda: running_card.locator("progress").evaluate("(progress) => progress.value") > 0, 240)
    page.reload()
    expect(running_card).to_contain_text("Working")
    expect(queued_card).to_contain_text("Waiting for its turn")
    skipped_card.get_by_role("button", name="Cancel").click()
    expect(skipped_card).to_contain_text("Cancelled.")
    check_layout(page, "protect-running")

    running_card.get_by_role("button", name="Cancel").press("Enter")
    expect(running_card).to_contain_text("Cancelled.")
    expect(running_card).to_be_focused()
    expect(queued_card.locator(".headline")).to_contain_text("Not protected")

    skipped_card.get_by_label("Preset").select_option("weak")
    skipped_card.get_by_role("button", name="Try again").click()
    expect(skipped_card.locator(".headline")).to_contain_text("Not protected")
    expect(skipped_card).to_have_count(1)


def test_presets_are_compared_on_one_level_matched_excerpt(page, app, speech):
    recording = np.concatenate([speech, speech])
    page.get_by_role("link", name="Compare by ear").click()
    check_layout(page, "compare-empty")
    for name in ("endless", "partial"):
        page.get_by_role("checkbox", name=name).uncheck()
    page.evaluate(OBSERVE_SOURCES_SCRIPT)
    drop_files(page, {"episode.wav": encode_audio(recording)})
    expected_badges = ["Unprotected", "Protected against ge2e", "Still recognized", "Failed"]
    expect(page.locator(".clip .badge")).to_have_text(expected_badges)

    (job,) = app.wait_for_jobs()
    original, *outputs = (
        soundfile.read(io.BytesIO(app.send_request("GET", f"api/jobs/{job['id']}/outputs/{clip['output']}").body))[0]
        for clip in job["result"]["clips"][:3]
    )
    start = round(job["result"]["start_s"] * 16_000)
    assert compute_waveform_correlation(original, recording[start : start + 160_000]) > 0.9999
    for output in outputs:
        assert 0.8 < compute_waveform_correlation(output, original) < 0.99999
        assert compute_loudness_lufs(output) == pytest.approx(compute_loudness_lufs(original), abs=0.05)

    def wait_for_audible_clip(index):
        read_gains = "sourceGains.map((gain) => Math.round(100 * gain.value))"
        wait_until(lambda: page.evaluate(read_gains) == [100 * (index == other) for other in range(3)])

    expect(page.locator(".clip input:enabled")).to_have_count(3)
    page.get_by_role("button", name="Play").click()
    wait_for_audible_clip(0)
    press_tab_until_focused(page, page.get_by_role("radio", name="Original"))
    for key, index in [("ArrowDown", 1), ("o", 0), ("o", 1)]:
        page.keyboard.press(key)
        wait_for_audible_clip(index)  # There are still three sources, so none was restarted.
    check_layout(page, "compare-playing")

    for name in ("quick", "weak", "unavailable"):
        page.get_by_role("checkbox", name=name).uncheck()
    page.get_by_role("checkbox", name="endless").check()
    page.get_by_label("Start at").fill("0:02")
    page.get_by_role("button", name="Compare again").click()
    expect(page.locator("#excerpt-range")).to_contain_text("0:02–0:12")
    page.reload()
    expect(page.locator(".clip .badge")).to_have_text(["Unprotected", "Not ready yet"])
    check_layout(page, "compare-running")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator("#comparison")).to_contain_text("Cancelled.")


def test_player_switches_without_gap_click_or_offset(page):
    output = np.array(page.evaluate(RENDER_SWITCH_SCRIPT))[1600:]  # Playback starts 0.1 s after the call.
    offset = output - np.arange(len(output)) / 16_000  # 0 for the first clip, and 0.01 for the second.
    assert offset[:7900] == pytest.approx(0, abs=1e-5)
    assert offset[9000:] == pytest.approx(0.01, abs=1e-5)
    assert -1e-5 < np.diff(offset).min() < np.diff(offset).max() < 3e-4


def test_dropped_and_read_speech_is_enrolled(page, app, speech):
    """Either recording alone is too short, so the training succeeds only if both reach it."""
    page.get_by_role("link", name="Your voice").click()
    expect(page.locator("#passage")).to_contain_text("Early on Thursday")
    check_layout(page, "enroll-empty")
    drop_files(page, {"me.wav": encode_audio(np.tile(speech, 2)[: 23 * 16_000]), "notes.txt": b"not audio"})
    page.get_by_role("button", name="Remove notes.txt").click()
    expect(page.locator("#recordings li")).to_have_count(1)
    page.get_by_role("button", name="Train my guard").click()
    expect(page.locator("#enroll-jobs")).to_contain_text("enrollment requires 25 s or more")
    check_layout(page, "enroll-failed")
    assert not app.profile_path.exists()

    page.context.grant_permissions([])
    page.get_by_role("button", name="Start recording").click()
    expect(page.locator("#error")).to_contain_text("The browser did not allow the microphone")
    check_layout(page, "enroll-denied")
    page.context.grant_permissions(["microphone"])
    page.get_by_role("button", name="Start recording").click()
    wait_until(lambda: page.locator("#record-level").evaluate("(meter) => meter.value") > -30)
    check_layout(page, "enroll-recording")
    expect(page.locator("#record-time")).to_have_text(re.compile(r"0:[1-5]\d|[1-9]:"))
    page.get_by_role("button", name="Finish recording").click()
    expect(page.locator("#recordings li")).to_contain_text(["me.wav", "Passage"])
    expect(page.get_by_role("button", name="Train my guard")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#enroll-jobs h3")).to_have_text([re.compile("Training your guard|saved")])
    check_layout(page, "enroll-running")
    expect(page.locator("#enroll-jobs")).to_contain_text("Your guard is saved")
    expect(page.locator("#enroll-jobs")).to_contain_text("Predicted quality: PESQ")
    (encoder,) = load_profile(app.profile_path).encoders
    expect(page.locator("#enroll-jobs .headline")).to_contain_text(
        "Protected" if encoder.protected else "Not protected"
    )
    expect(page.locator("#protect-preset option").last).to_have_text("one-step-guard")
    check_layout(page, "enroll-done")

    page.get_by_role("button", name="Train my guard").click()
    expect(page.get_by_role("checkbox", name="Replace the guard")).to_be_focused()
    assert [job["state"] for job in app.get_state()["jobs"]] == ["done"]


def test_live_microphone_is_started_watched_muted_and_stopped(page, app, sound_server, profile_path, speech):
    if not sound_server:
        pytest.skip("pulseaudio is not installed")
    profile = load_profile(profile_path)
    unavailable_encoder = profile.encoders[0].model_copy(update={"name": "wavlm", "source": "wavlm"})
    replace(profile, encoders=(*profile.encoders, unavailable_encoder)).save(app.profile_path)
    sound_server.add_microphone("unplugged_mic")
    page.reload()
    page.get_by_role("link", name="Live microphone").click()
    state = page.locator("#live-state")
    page.locator("#live-microphone").select_option("unplugged_mic")
    sound_server.remove_device("unplugged_mic")
    page.get_by_role("button", name="Start", exact=True).click()
    expect(page.locator("#live-outcome")).to_contain_text("unplugged_mic")
    check_layout(page, "live-failed")

    page.locator("#live-microphone").select_option("fake_mic")
    page.get_by_role("checkbox", name="default microphone").check()
    page.get_by_role("button", name="Start", exact=True).click()
    expect(state).to_be_visible()
    check_layout(page, "live-starting")
    expect(page.get_by_role("button", name="Mute")).to_be_visible()
    assert sound_server.run_pactl("get-default-source").strip() == "streamguard"
    read_output = sound_server.start_recording(client_name="<b>Call</b>")
    sound_server.play_audio(np.tile(resample(speech, 16_000, SAMPLE_RATE), 30))
    expect(state).to_have_text("Not recognised by ge2e")
    expect(page.locator("#live-scores")).to_contain_text("Does not recognize you")
    expect(page.locator("#live-panel")).to_contain_text("may still convince a listener", use_inner_text=True)
    expect(page.locator("#live-statistics")).to_contain_text("<b>Call</b>")
    expect(page.locator("#live-gaps")).to_contain_text("Not covered: the recognizer wavlm")
    check_layout(page, "live-sending")
    assert read_output().any()

    page.keyboard.press("m")
    expect(state).to_have_text("MUTED")
    wait_until(lambda: not read_output()[-SAMPLE_RATE:].any())
    page.reload()
    expect(page.locator("#live-indicator")).to_have_text("Microphone muted")
    check_layout(page, "live-muted")
    page.get_by_role("button", name="Unmute").click()
    wait_until(lambda: read_output()[-SAMPLE_RATE:].any())

    sound_server.start_recording("fake_mic", client_name="Careless")
    expect(state).to_have_text("NOT PROTECTED: Careless is recording your raw microphone")
    expect(page.locator("#live-indicator")).to_have_text("Microphone not protected")
    check_layout(page, "live-unprotected")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("#live-outcome")).to_contain_text("NOT PROTECTED: Careless recorded your raw microphone")
    check_layout(page, "live-stopped")


def test_page_without_token_is_refused(blank_page, app):
    assert blank_page.goto(app.url).status == 200
    for path in ("/", "/api/state", "/main.js", f"/{'x' * 32}/"):
        assert blank_page.goto(app.origin + path).status == 403
    assert blank_page.context.cookies() == []


def test_other_origin_is_refused_even_with_token(blank_page, app):
    class ErrorPageHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    post_script = "(url) => fetch(url, { method: 'POST', mode: 'no-cors', body: 'x' }).catch(() => {})"
    read_script = "(url) => fetch(url).then(() => 'read', () => 'refused')"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ErrorPageHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            blank_page.goto(f"http://127.0.0.1:{server.server_port}/")
        finally:
            server.shutdown()
    for path in ("api/uploads?name=a.wav&kind=enroll", "api/quit"):
        blank_page.evaluate(post_script, app.url + path)
    assert blank_page.evaluate(read_script, f"{app.url}api/state") == "refused"
    with blank_page.expect_navigation() as navigation_info:
        blank_page.evaluate("(url) => void (location.href = url)", app.url)
    assert navigation_info.value.status == 403
    assert app.get_state() == {"jobs": [], "recordings": []}


def test_lost_connection_is_reported_and_quit_deletes_private_files(blank_page, tmp_path):
    with AppProcess(tmp_path, "--no-browser") as app, visit_app(blank_page, app) as page:
        app.upload_file("talk.wav", b"unprotected")
        page.get_by_role("link", name="Live microphone").click()
        expect(page.get_by_role("button", name="Start", exact=True)).to_be_disabled()
        check_layout(page, "live-without-guard")
        page.context.set_offline(True)
        expect(page.locator("#disconnected")).to_be_visible()
        check_layout(page, "disconnected")
        page.context.set_offline(False)
        expect(page.locator("#disconnected")).to_be_hidden()

        page.get_by_role("button", name="Quit").click()
        check_layout(page, "quit-dialog")
        page.get_by_role("button", name="Quit and delete").click()
        expect(page.get_by_role("heading", name="streamguard has ended")).to_be_visible()
        check_layout(page, "quit-ended")
        assert (app.process.wait(120), app.list_private_files()) == (0, [])
