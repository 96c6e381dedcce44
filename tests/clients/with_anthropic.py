"""Prints a message from Anthropic's SDK, piece by piece if the URL is followed by `stream`."""

import os
import sys

from anthropic import Anthropic

messages = Anthropic(base_url=sys.argv[1], auth_token=os.environ["API_KEY"]).messages
if "stream" in sys.argv:
    for event in messages.create(model="m", max_tokens=9, messages=[], stream=True):
        if event.type == "content_block_delta" and event.delta.type == "text_delta":
            print(event.delta.text, end="", flush=True)
else:
    for block in messages.create(model="m", max_tokens=9, messages=[]).content:
        if block.type == "text":
            print(block.text, end="")
