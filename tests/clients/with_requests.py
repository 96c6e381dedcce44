"""Prints the body at a URL, fetched by requests as the environment says."""

import sys

import requests

reply = requests.get(sys.argv[1], timeout=50)
reply.raise_for_status()
print(reply.text, end="")
