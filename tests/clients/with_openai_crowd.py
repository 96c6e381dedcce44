"""Asks OpenAI's SDK for as many completions at once as the number after the URL, and prints them."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

from openai import OpenAI

chat = OpenAI(
    base_url=sys.argv[1], api_key=os.environ["API_KEY"], max_retries=0
).chat.completions
calls = int(sys.argv[2])


def ask(_: int) -> str:
    reply = chat.create(
        model="m", messages=[{"role": "user", "content": "Hello"}], max_tokens=2000
    )
    return reply.choices[0].message.content or ""


with ThreadPoolExecutor(calls) as pool:
    print("".join(pool.map(ask, range(calls))), end="")
