"""The description at /openapi.json. The routes read their own bodies, so FastAPI does not know their schemas."""

from collections.abc import Mapping

from fastapi import FastAPI
from pydantic.json_schema import models_json_schema

from orchestrator.api.bodies import Json, Strict
from orchestrator.api.endpoints import ENDPOINTS

_OBJECT = {"application/json": {"schema": {"type": "object"}}}
_EVENTS = {"text/event-stream": {"schema": {"type": "string"}}}
_HEADERS = {"x-request-id": "Names the request in every program's log.", "traceparent": "The trace to continue."}
_KEYS = {"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}}


def describe_api(app: FastAPI, bodies: Mapping[str, type[Strict]], needs_key: bool) -> Json:
    """`bodies` are those of the POST routes, by path."""
    kinds = dict.fromkeys(bodies.values())
    references, schemas = models_json_schema(
        [(kind, "validation") for kind in kinds], ref_template="#/components/schemas/{model}"
    )
    document = app.openapi()
    components = document.setdefault("components", {})
    components["schemas"] = components.get("schemas", {}) | schemas["$defs"]
    for path, kind in bodies.items():
        document["paths"][path]["post"] |= _operation(references[kind, "validation"], generates=path in ENDPOINTS)
    if needs_key:
        components["securitySchemes"] = _KEYS
        document["security"] = [{name: []} for name in _KEYS]
        document["paths"]["/health"]["get"]["security"] = []
    return document


def _operation(schema: Json, generates: bool) -> Json:
    headers = [
        {"name": name, "in": "header", "description": description, "schema": {"type": "string"}}
        for name, description in _HEADERS.items()
    ]
    return {
        "parameters": headers if generates else [],
        "requestBody": {"required": True, "content": {"application/json": {"schema": schema}}},
        "responses": {
            "200": {"description": "The reply.", "content": _OBJECT | _EVENTS if generates else _OBJECT},
            "default": {"description": "An error, in the shape of the route's dialect.", "content": _OBJECT},
        },
    }
