"""Streams one reply with the SDK named second, and hangs up after as many pieces as are given third."""

import os
import sys
from itertools import islice

from anthropic import Anthropic
from openai import OpenAI

url, sdk, pieces = sys.argv[1], sys.argv[2], int(sys.argv[3])
key = os.environ["API_KEY"]
question = "Why do rivers bend as they cross a plain, and why do the bends move over the years?"

if sdk == "openai":
    with OpenAI(base_url=f"{url}/v1", api_key=key).chat.completions.create(
        model="large",
        max_tokens=4096,
        messages=[{"role": "user", "content": question}],
        stream=True,
    ) as chunks:
        print(len(list(islice(chunks, pieces))))
else:
    with Anthropic(base_url=url, api_key=key).messages.create(
        model="large",
        max_tokens=4096,
        messages=[{"role": "user", "content": question}],
        stream=True,
    ) as events:
        print(len(list(islice(events, pieces))))
