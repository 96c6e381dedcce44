"""Holds an OpenAPI document to real exchanges. Both are in the JSON file that is the argument."""

import json
import re
import sys
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from jsonschema import Draft202012Validator


def close(schema: Any) -> None:
    """Makes a member that the document does not describe an error."""
    if isinstance(schema, dict):
        if "properties" in schema:
            schema.setdefault("additionalProperties", False)
        schema = list(schema.values())
    if isinstance(schema, list):
        for part in schema:
            close(part)


def main() -> None:
    given = json.loads(Path(sys.argv[1]).read_text())
    paths, components = given["document"]["paths"], given["document"]["components"]
    for schema in components["schemas"].values():
        Draft202012Validator.check_schema(schema)
        close(schema)

    def validate(value: Any, content: Any) -> None:
        Draft202012Validator({**content["schema"], "components": components}).validate(
            value
        )

    untried = {(path, method) for path in paths for method in paths[path]}
    for exchange in given["exchanges"]:
        target, method = urlsplit(exchange["target"]), exchange["method"]
        [path] = [
            p for p in paths if re.fullmatch(re.sub(r"{\w+}", "[^/]+", p), target.path)
        ]
        operation = paths[path][method]
        known = {parameter["name"] for parameter in operation.get("parameters", [])}
        assert set(parse_qs(target.query)) <= known, (
            f"undescribed parameter in {target}"
        )
        if exchange["request"] is not None:
            validate(
                exchange["request"],
                operation["requestBody"]["content"]["application/json"],
            )
        status, replies = exchange["status"], operation["responses"]
        reply = replies[str(status) if status < 400 else "default"]
        validate(exchange["reply"], reply["content"][exchange["type"]])
        assert [] not in exchange["reply"].values(), (
            f"an empty list proves nothing: {target}"
        )
        if status < 400:
            untried.discard((path, method))
    assert not untried, f"no exchange for {untried}"


main()
