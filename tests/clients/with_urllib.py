"""Prints the body at a URL, fetched by urllib with Python 3.13's strict X.509 checks."""

import ssl
import sys
import urllib.request

context = ssl.create_default_context()
context.verify_flags |= ssl.VERIFY_X509_STRICT
with urllib.request.urlopen(sys.argv[1], timeout=50, context=context) as reply:
    print(reply.read().decode(), end="")
