"""Asks for a file twice, through Google's client, and prints how each call ended."""

import sys

from googleapiclient.errors import HttpError  # type: ignore[import-untyped]
from googleapiclient.http import HttpRequest, build_http  # type: ignore[import-untyped]
from googleapiclient.model import JsonModel  # type: ignore[import-untyped]

for _ in range(2):
    url = f"{sys.argv[1]}/drive/v3/files/1"
    try:
        print(HttpRequest(build_http(), JsonModel().response, url).execute()["id"])
    except HttpError as error:
        print(error.reason)
