"""A long or narrow link, as a TCP relay on loopback."""

import asyncio
import math
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_PACKET = 16 << 10
_PACKETS_IN_FLIGHT = 64


class _Direction:
    """One way over the link, which all its connections share packet by packet."""

    def __init__(self, delay: float, bytes_per_second: float, packets: list[int] | None) -> None:
        self._packets = packets
        self.delay = delay
        self._bytes_per_second = bytes_per_second
        self._turn = asyncio.Lock()

    async def transmit(self, size: int) -> None:
        if self._packets is not None:
            self._packets.append(size)
        if math.isfinite(self._bytes_per_second):
            async with self._turn:
                await asyncio.sleep(size / self._bytes_per_second)


async def _relay(source: asyncio.StreamReader, destination: asyncio.StreamWriter, direction: _Direction) -> None:
    in_flight: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_PACKETS_IN_FLIGHT)

    async def take() -> None:
        with suppress(ConnectionError):
            while data := await source.read(_PACKET):
                await direction.transmit(len(data))
                await in_flight.put((time.monotonic() + direction.delay, data))
        await in_flight.put((0.0, b""))

    taking = asyncio.create_task(take())
    try:
        with suppress(ConnectionError):
            while (packet := await in_flight.get())[1]:
                await asyncio.sleep(packet[0] - time.monotonic())
                destination.write(packet[1])
                await destination.drain()
    finally:
        taking.cancel()
        destination.close()


@contextmanager
def link(
    address: str, round_trip_ms: float = 0.0, bytes_per_second: float = float("inf"), packets: list[int] | None = None
) -> Iterator[str]:
    """An address that leads to `address`, which is on this host. `packets` gets the size of each, either way."""
    host, _, port = address.rpartition(":")
    out, back = (_Direction(round_trip_ms / 2e3, bytes_per_second, packets) for _ in range(2))

    async def connect(near_reader: asyncio.StreamReader, near_writer: asyncio.StreamWriter) -> None:
        with suppress(OSError, asyncio.CancelledError):
            far_reader, far_writer = await asyncio.open_connection(host, int(port))
            await asyncio.gather(_relay(near_reader, far_writer, out), _relay(far_reader, near_writer, back))
        near_writer.close()

    runner, closing = asyncio.Runner(loop_factory=asyncio.new_event_loop), asyncio.Event()
    server = runner.get_loop().run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))

    def serve() -> None:
        with runner:
            runner.run(closing.wait())
            server.close()

    loop, thread = runner.get_loop(), threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(closing.set)
        thread.join()
