"""Prints as JSON the spans in the OTLP export requests that are in the files named."""

import json
import sys
from pathlib import Path
from typing import Any

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)


def attributes(holder: Any) -> dict[str, Any]:
    return {
        pair.key: getattr(pair.value, pair.value.WhichOneof("value"))
        for pair in holder.attributes
    }


spans = [
    {
        "name": span.name,
        "kind": span.SpanKind.Name(span.kind),
        "trace": span.trace_id.hex(),
        "id": span.span_id.hex(),
        "parent": span.parent_span_id.hex(),
        "links": [link.span_id.hex() for link in span.links],
        "seconds": (span.end_time_unix_nano - span.start_time_unix_nano) / 1e9,
        "failed": span.status.code == span.status.STATUS_CODE_ERROR,
        "resource": attributes(source.resource),
        **attributes(span),
    }
    for path in sys.argv[1:]
    for source in ExportTraceServiceRequest.FromString(
        Path(path).read_bytes()
    ).resource_spans
    for scope in source.scope_spans
    for span in scope.spans
]
print(json.dumps(spans))
