import asyncio

from draftwire.generation import Chunk
from orchestrator.chunk_buffer import ChunkBuffer


def read_all(chunks, running):
    """The first is read alone, and the others come while the reader waits."""

    async def read():
        buffer, taken = ChunkBuffer(256, 60), []
        for group in (chunks[:1], chunks[1:]):
            arrival = buffer.arrival(running)
            for chunk in group:
                buffer.put(chunk)
            await arrival
            while buffer.items:
                taken.append(buffer.take())
        return [(chunk.index, chunk.text, chunk.token_ids, chunk.drafted_tokens) for chunk in taken]

    return asyncio.run(read())


CHUNKS = [
    Chunk(0, "a", (1,)),
    Chunk(0, "bc", (2, 3), drafted_tokens=1),
    Chunk(0, "d", (4,)),
    Chunk(0, "ef", (5, 6), drafted_tokens=1),
    Chunk(1, "g", (7,)),
]


def test_a_quiet_server_sends_each_round_by_itself():
    assert [text for _, text, _, _ in read_all(CHUNKS, running=8)] == ["a", "bc", "d", "ef", "g"]


def test_a_busy_one_adds_a_choices_plain_rounds_to_the_chunk_before():
    expected = [(0, "a", (1,), 0), (0, "bcd", (2, 3, 4), 1), (0, "ef", (5, 6), 1), (1, "g", (7,), 0)]
    assert read_all(CHUNKS, running=9) == expected
