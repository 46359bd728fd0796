"""Draftwire's own client, streamed and with asyncio. Usage: python client.py [ADDRESS]"""

import asyncio
import sys

from draftwire.client import AsyncClient, Chat, Client

address = sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50050"
question = Chat([{"role": "user", "content": "Name a colour."}])

with Client(address) as client:
    for chunk in client.generate(question, max_tokens=24, seed=1):
        print(chunk.text, end="", flush=True)
    print()


async def two_at_once() -> None:
    async with AsyncClient(address) as client:
        for answer in await asyncio.gather(*(client.complete(question, max_tokens=24, seed=seed) for seed in (2, 3))):
            print(answer.text)


asyncio.run(two_at_once())
