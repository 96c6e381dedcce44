"""Asks a model through an SDK that has only its base URL and its key changed. Prints how that ended."""

import sys

import anthropic
import openai

sdk, base_url, api_key, model = sys.argv[1:]
try:
    if sdk == "openai":
        chat = openai.OpenAI(base_url=base_url, api_key=api_key).chat.completions
        print(chat.create(model=model, messages=[]).id)
    else:
        messages = anthropic.Anthropic(base_url=base_url, api_key=api_key).messages
        print(messages.create(model=model, max_tokens=9, messages=[]).id)
except (openai.APIStatusError, anthropic.APIStatusError) as error:
    print(type(error).__name__, error.message)
