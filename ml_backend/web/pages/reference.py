"""The API's OpenAPI document, and a page made from it."""

import json

from fastapi import Request, Response
from fastapi.responses import JSONResponse

from ml_backend.json_objects import Json
from ml_backend.web.api.routing import ERROR_RESPONSES
from ml_backend.web.pages.rendering import create_page_router, render_page

router = create_page_router()


@router.get("/openapi.json")
def get_openapi_document(request: Request) -> Response:
    return JSONResponse(request.app.openapi())


@router.get("/docs")
def show_reference(request: Request) -> Response:
    schema = request.app.openapi()
    subjects: dict[str, list[Json]] = {}
    for path, methods in schema["paths"].items():
        for method, route in methods.items():
            described = _describe_route(route, schema) | {"method": method.upper(), "path": path}
            subjects.setdefault(route["tags"][0], []).append(described)
    return render_page(request, "reference.html", subjects=subjects, errors=ERROR_RESPONSES)


def _describe_route(route: Json, document: Json) -> Json:
    """Convert a `route` of the OpenAPI `document` into the values of reference.html."""

    def resolve_reference(schema: Json) -> Json:
        name = schema.get("$ref", "").rpartition("/")[2]
        return dict(document["components"]["schemas"][name]) if name else schema

    def format_type(schema: Json) -> str:
        schema = resolve_reference(schema)
        if "anyOf" in schema:
            return " or ".join(map(format_type, schema["anyOf"]))
        if "enum" in schema:
            return " | ".join(schema["enum"])
        if "items" in schema:
            return f"list of {format_type(schema['items'])}"
        if "properties" in schema:
            return "{" + ", ".join(schema["properties"]) + "}"
        return "file" if "contentMediaType" in schema else str(schema.get("type", "any"))

    def describe_field(name: str, schema: Json, note: str | None = None) -> Json:
        default = schema.get("default")
        default_note = "" if default in (None, []) else f" Default: {json.dumps(default)}."
        return {"name": name, "kind": format_type(schema), "note": (note or "") + default_note}

    def describe_fields(content: Json) -> list[Json]:
        schemas = [resolve_reference(media.get("schema", {})) for media in content.values()]
        element_schema = resolve_reference(schemas[0].get("items", schemas[0])) if schemas else {}
        properties = element_schema.get("properties", {}).items()
        return [
            describe_field(name, schema, schema.get("description")) for name, schema in properties
        ]

    query = [p for p in route.get("parameters", ()) if p["in"] == "query"]
    body = route.get("requestBody", {}).get("content", {})
    response = next(r["content"] for code, r in route["responses"].items() if code.startswith("2"))
    is_list = any("items" in media.get("schema", {}) for media in response.values())
    return {
        "id": route["operationId"],
        "paragraphs": route["description"].split("\n\n"),
        "tables": {
            "Query": [describe_field(p["name"], p["schema"], p.get("description")) for p in query],
            f"Body ({', '.join(body)})": describe_fields(body),
            "Reply: a list of" if is_list else "Reply": describe_fields(response),
        },
        "media": list(response),
    }
