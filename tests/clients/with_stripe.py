"""Prints a new customer's name from Stripe's SDK or, with `stream`, a file as it comes."""

import os
import sys

import stripe

stripe.ca_bundle_path = os.environ["SSL_CERT_FILE"]

url = sys.argv[1]
client = stripe.StripeClient(
    os.environ["API_KEY"], base_addresses={"api": url, "files": url}
)
if "stream" in sys.argv:
    for piece in client.v1.quotes.pdf("qt_1").io.stream():
        print(piece.decode(), end="", flush=True)
else:
    print(client.v1.customers.create().name, end="")
