"""Prints the body at a URL as it comes, or a WebSocket's echoes, fetched by aiohttp."""

import asyncio
import os
import sys

import aiohttp


async def main(url: str) -> None:
    headers = {"Authorization": f"Bearer {os.environ['API_KEY']}"}
    async with aiohttp.ClientSession(headers=headers, trust_env=True) as session:
        if url.startswith("ws"):
            async with session.ws_connect(url) as socket:
                for message in ["one.", "two."]:
                    await socket.send_str(message)
                    print(await socket.receive_str(), end="")
            return
        async with session.get(url) as reply:
            async for piece in reply.content.iter_any():
                print(piece.decode(), end="", flush=True)
            reply.raise_for_status()


asyncio.run(main(sys.argv[1]))
