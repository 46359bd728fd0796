import asyncio

from draftwire.rpc.outbox import Outbox


def test_past_its_bound_it_loses_the_oldest_items():
    async def fill_and_read():
        outbox = Outbox(max_bytes=25)
        for item in "abcd":
            outbox.put(item, 10)
        outbox.close()
        return [item async for item in outbox]

    assert asyncio.run(fill_and_read()) == ["c", "d"]
