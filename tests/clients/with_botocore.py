"""Prints the signature that botocore gives the request on standard input, which is JSON."""

import json
import sys

from botocore import auth, awsrequest, credentials  # type: ignore[import-untyped]

given = json.load(sys.stdin)
request = awsrequest.AWSRequest(
    given["method"], given["url"], given["headers"], given["body"].encode()
)
request.context["timestamp"] = given["headers"]["x-amz-date"]
kind = auth.S3SigV4Auth if given["service"] == "s3" else auth.SigV4Auth
signer = kind(credentials.Credentials("id", "secret"), given["service"], "eu-west-1")
canonical = signer.canonical_request(request)
print(signer.signature(signer.string_to_sign(request, canonical), request), end="")
