"""Prints a completion from OpenAI's SDK, piece by piece if the URL is followed by `stream`."""

import os
import sys

from openai import OpenAI

chat = OpenAI(base_url=sys.argv[1], api_key=os.environ["API_KEY"]).chat.completions
if "stream" in sys.argv:
    for chunk in chat.create(model="m", messages=[], stream=True):
        print(chunk.choices[0].delta.content, end="", flush=True)
else:
    print(chat.create(model="m", messages=[]).choices[0].message.content, end="")
