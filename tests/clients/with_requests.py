"""Prints the body at a URL as it comes, fetched by requests."""

import os
import sys

import requests

headers = {"Authorization": f"Bearer {os.environ['API_KEY']}"}
with requests.get(sys.argv[1], headers=headers, stream=True, timeout=50) as reply:
    for piece in reply.iter_content(chunk_size=None):
        print(piece.decode(), end="", flush=True)
    reply.raise_for_status()
