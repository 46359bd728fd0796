import asyncio
from types import SimpleNamespace

from draftwire.rpc.outbox import Outbox


def test_past_its_bound_it_loses_the_oldest_droppable_items_and_no_others():
    async def fill_and_read():
        outbox = Outbox(max_bytes=25)
        for item, size in [("open", 0), ("a", 10), ("round", 0), ("b", 10), ("c", 10), ("d", 10)]:
            outbox.put(item, size)
        outbox.close()
        return [item async for item in outbox]

    assert asyncio.run(fill_and_read()) == ["open", "round", "c", "d"]


def test_droppable_items_that_have_waited_too_long_give_way_to_new_ones(monkeypatch):
    async def fill_and_read():
        outbox = Outbox(max_seconds=2)
        for item, size, now in [("open", 0, 0), ("a", 10, 0), ("b", 10, 2), ("round", 0, 2), ("c", 10, 3)]:
            monkeypatch.setattr("draftwire.rpc.outbox.time", SimpleNamespace(monotonic=lambda now=now: now))
            outbox.put(item, size)
        outbox.close()
        return [item async for item in outbox]

    assert asyncio.run(fill_and_read()) == ["open", "b", "round", "c"]
