"""Runs a small eval with OpenAI's SDK: embeddings, completions and streams. Prints every result."""

import os
import sys

from openai import OpenAI

client = OpenAI(base_url=sys.argv[1], api_key=os.environ["API_KEY"])
chat = client.chat.completions
for question in ["one", "two"]:
    print(client.embeddings.create(model="large", input=question).data[0].embedding)
    reply = chat.create(model="large", messages=[{"role": "user", "content": question}])
    print(reply.choices[0].message.content)
    for chunk in chat.create(
        model="large", messages=[{"role": "user", "content": question}], stream=True
    ):
        print([choice.delta.content for choice in chunk.choices])
