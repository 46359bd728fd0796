import asyncio

from draftwire.outbox import Outbox


def test_past_its_bound_it_loses_the_oldest_droppable_items_and_no_others():
    async def fill_and_read():
        outbox = Outbox(max_bytes=25)
        for item, size in [("open", 0), ("a", 10), ("round", 0), ("b", 10), ("c", 10), ("d", 10)]:
            outbox.put(item, size)
        outbox.close()
        return [item async for item in outbox]

    assert asyncio.run(fill_and_read()) == ["open", "round", "c", "d"]
