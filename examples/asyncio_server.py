"""A TCP server that protects many concurrent streams on one event loop, each with its own guard and monitor.

A client sends 48 kHz mono s16le, and reads the same number of samples back, 16 ms late. When it closes its side, it
gets the last 16 ms, and the server prints the stream's verdict as JSON. The server listens on loopback only.

    python examples/asyncio_server.py me.sgp --port 8765
    python examples/asyncio_server.py me.sgp --demo talk.flac --streams 8
"""

import argparse
import asyncio
import json
import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import soundfile
import soxr

import streamguard

HOST, SAMPLE_RATE, BLOCK_S = "127.0.0.1", 48_000, 0.02
BLOCK_LENGTH = round(SAMPLE_RATE * BLOCK_S)
BLOCK_BYTES = 2 * BLOCK_LENGTH


def create_stream(profile: bytes) -> tuple[streamguard.Guard, streamguard.Monitor]:
    """The guards share the profile's weights, and the monitors share worker processes."""
    guard = streamguard.Guard(profile)
    guard.prepare(SAMPLE_RATE, BLOCK_LENGTH)
    return guard, streamguard.Monitor(profile, sample_rate=SAMPLE_RATE, latency_samples=guard.latency_samples)


async def serve_stream(profile: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async def send_protected(block: np.ndarray) -> None:
        output = guard.process(block)  # It takes a small fraction of 20 ms, so it runs on the event loop.
        monitor.add_input(block)
        monitor.add_output(output)
        writer.write(output.tobytes())
        await writer.drain()
        await asyncio.sleep(0)  # Reading buffered data does not yield, so a fast client would starve the others.

    client_port = writer.get_extra_info("peername")[1]
    with closing(writer), suppress(ConnectionError):
        guard, monitor = await asyncio.to_thread(create_stream, profile)
        try:
            while True:
                await send_protected(np.frombuffer(await reader.readexactly(BLOCK_BYTES), "<i2"))
        except asyncio.IncompleteReadError as end:
            await send_protected(np.frombuffer(end.partial, "<i2", len(end.partial) // 2))
            await send_protected(np.zeros(guard.latency_samples, np.int16))
    report = await asyncio.to_thread(monitor.finish)
    print(json.dumps({"client_port": client_port, **report.to_dict()}), flush=True)


async def run_client(port: int, audio: bytes) -> bytes:
    """Send `audio` in real time, and return the reply."""
    reader, writer = await asyncio.open_connection(HOST, port)
    with closing(writer):
        reply, start_time = asyncio.create_task(reader.read()), time.monotonic()
        for index, start in enumerate(range(0, len(audio), BLOCK_BYTES)):
            await asyncio.sleep(start_time + index * BLOCK_S - time.monotonic())
            writer.write(audio[start : start + BLOCK_BYTES])
            await writer.drain()
        writer.write_eof()
        return await reply


async def run_server(profile: bytes, port: int, demo_audio: bytes | None = None, stream_count: int = 0) -> list[bytes]:
    """Serve until interrupted. With `demo_audio`, return the replies to `stream_count` clients that send it."""
    create_stream(profile)[1].close()  # Validates the profile and compiles the kernels before the first client.
    handlers: set[asyncio.Task] = set()

    def accept_client(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        handler = asyncio.create_task(serve_stream(profile, reader, writer))
        handlers.add(handler)
        handler.add_done_callback(handlers.discard)

    async with await asyncio.start_server(accept_client, HOST, port) as server:
        port = server.sockets[0].getsockname()[1]
        print(json.dumps({"port": port}), flush=True)
        if demo_audio is None:
            await server.serve_forever()
        replies = await asyncio.gather(*(run_client(port, demo_audio) for _ in range(stream_count)))
        await asyncio.gather(*handlers)
        return replies


def main() -> None:
    parser = argparse.ArgumentParser(description="Protect concurrent streams over TCP.")
    parser.add_argument("profile", type=Path)
    parser.add_argument("--port", type=int, default=0, help="default: any free port")
    parser.add_argument("--demo", type=Path, metavar="AUDIO", help="send this file from --streams clients, then exit")
    parser.add_argument("--streams", type=int, default=8)
    arguments = parser.parse_args()
    demo_audio = None
    if arguments.demo:
        audio, sample_rate = soundfile.read(arguments.demo, dtype="int16", always_2d=True)
        demo_audio = soxr.resample(audio[:, 0], sample_rate, SAMPLE_RATE).tobytes()
    with suppress(KeyboardInterrupt):
        asyncio.run(run_server(arguments.profile.read_bytes(), arguments.port, demo_audio, arguments.streams))


if __name__ == "__main__":
    main()
