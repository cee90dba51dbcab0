"""The ASGI application for the inspector page and its JSON API, with Host and Origin validation."""

from collections.abc import Callable
from pathlib import Path

import msgspec
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers, MutableHeaders
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import FileResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from compactd.engine.policy import DEFAULT_BUDGET
from compactd.errors import ApiError, CompactdError
from compactd.formats import MAX_FILE_BYTES, read_conversation
from compactd.history.cuts import DEFAULT_KEEP_TURNS
from compactd.history.decoding import JsonSyntaxError
from compactd.history.messages import Json, format_json
from compactd.inspector.comparison import is_earlier_file, is_likely_compaction
from compactd.inspector.documents import Document, OpenDocuments
from compactd.inspector.masking import mask_conversation
from compactd.runtime.browser_guard import BrowserGuard

_PAGE_DIRECTORY = Path(__file__).with_name("page")
# The system MIME database may map scripts to text/plain, which browsers do not execute.
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}
_MAX_LINES_PER_REQUEST = 1000
_MAX_PARAM_DIGITS = 9


def create_inspector_app(documents: OpenDocuments) -> Starlette:
    """Return the ASGI application that serves `documents`."""

    def build_route(path: str, handler: Callable[[Document, Request], object]) -> Route:
        return Route(
            "/documents/{id}" + path,
            lambda request: _build_json_response(handler(documents[request.path_params["id"]], request)),
        )

    async def upload_document(request: Request) -> Response:
        data = bytearray()
        async for chunk in request.stream():
            data += chunk
            if len(data) > MAX_FILE_BYTES:
                break
        name = request.query_params.get("name", "conversation.json")
        return await run_in_threadpool(
            lambda: _build_json_response(
                documents.add_document(name, read_conversation(bytes(data))).build_overview()
            )
        )

    routes = [
        Route("/", _serve_asset),
        Route("/page/{name}", _serve_asset),
        Route("/documents", upload_document, methods=["POST"]),
        build_route("", lambda document, _: document.build_overview()),
        build_route("/lines", _get_lines),
        build_route(
            "/lines/{index:int}", lambda document, request: document.get_line(request.path_params["index"])
        ),
        build_route(
            "/messages/{index:int}",
            lambda document, request: document.get_message(request.path_params["index"]),
        ),
        build_route("/messages/{index:int}/excerpt", _get_excerpt),
        build_route(
            "/search/messages",
            lambda document, request: document.search_messages(_get_search_phrase(request)),
        ),
        build_route(
            "/search/lines", lambda document, request: document.search_lines(_get_search_phrase(request))
        ),
        build_route(
            "/compare/{other_id}",
            lambda document, request: document.build_comparison(documents[request.path_params["other_id"]]),
        ),
        build_route(
            "/pair/{other_id}",
            lambda document, request: _order_document_pair(
                document, documents[request.path_params["other_id"]]
            ),
        ),
        build_route("/preview", _preview_compaction),
        build_route("/preview/messages/{index:int}", _get_preview_message),
        build_route("/download/{version}", _build_download_payload),
    ]
    return Starlette(
        routes=routes,
        middleware=[Middleware(_add_security_middleware)],
        exception_handlers={CompactdError: _build_error_response},
    )


def _add_security_middleware(app: ASGIApp) -> ASGIApp:
    guard = BrowserGuard()

    async def handle_request(scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        handler = app
        if scope["type"] == "http":
            try:
                guard.validate_request(scope["method"], Headers(scope=scope))
            except ApiError as error:
                handler = _build_error_response(None, error)
        await handler(scope, receive, send_with_headers)

    return handle_request


def _build_json_response(value: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _build_error_response(_request: object, error: Exception) -> Response:
    details: Json = {"message": str(error)}
    if isinstance(error, JsonSyntaxError):
        details |= {"line": error.line, "column": error.column}
    return _build_json_response({"error": details}, error.status if isinstance(error, ApiError) else 400)


def _serve_asset(request: Request) -> Response:
    name = request.path_params.get("name", "index.html")
    for path in _PAGE_DIRECTORY.iterdir():
        if path.name == name:
            return FileResponse(path, media_type=_MEDIA_TYPES.get(path.suffix))
    raise ApiError(404, f"Page asset {name!r} does not exist.")


def _parse_int_param(request: Request, name: str, default: int) -> int:
    text = request.query_params.get(name, str(default))
    if not (text.isdecimal() and len(text) <= _MAX_PARAM_DIGITS):
        raise ApiError(
            400,
            f"`{name}` must be a non-negative integer of at most {_MAX_PARAM_DIGITS} digits, got {text!r}.",
        )
    return int(text)


def _get_lines(document: Document, request: Request) -> list[Json]:
    return document.get_lines(
        _parse_int_param(request, "start", 0),
        min(_parse_int_param(request, "count", _MAX_LINES_PER_REQUEST), _MAX_LINES_PER_REQUEST),
    )


def _get_search_phrase(request: Request) -> str:
    return request.query_params.get("text", "")


def _get_excerpt(document: Document, request: Request) -> str:
    return document.get_excerpt(
        request.path_params["index"], _get_search_phrase(request), _parse_int_param(request, "hit_index", 0)
    )


def _order_document_pair(first: Document, second: Document) -> Json:
    """Return the ID of the earlier of `first` and `second`, and whether they form a compaction pair."""
    before, after = (
        (first, second) if is_earlier_file(first.compared_file, second.compared_file) else (second, first)
    )
    return {"before": before.id, "related": is_likely_compaction(before.compared_file, after.compared_file)}


def _compact_document(document: Document, request: Request) -> tuple[Json, list[str]]:
    """Return the compacted request body of `document`, and notices about repairs to its retained turns."""
    result = document.get_compaction(
        _parse_int_param(request, "budget", DEFAULT_BUDGET),
        _parse_int_param(request, "keep", DEFAULT_KEEP_TURNS),
    )
    return result.body, list(result.repairs)


def _preview_compaction(document: Document, request: Request) -> Json:
    body, notices = _compact_document(document, request)
    result = document.build_comparison(document.replace_body(body))
    return {**result, "remarks": notices}


def _get_preview_message(document: Document, request: Request) -> list[Json]:
    return document.replace_body(_compact_document(document, request)[0]).get_message(
        request.path_params["index"]
    )


def _build_download_payload(document: Document, request: Request) -> Json:
    match request.path_params["version"]:
        case "fixed":
            repair = document.repair_file(_parse_int_param(request, "summarized", 0))
            value, notices = repair.value, repair.format_report()
        case "masked":
            value, notices = mask_conversation(document.conversation)
        case "compacted":
            value, notices = _compact_document(document, request)
        case version:
            raise ApiError(404, f"`version` must be fixed, masked or compacted, got {version!r}.")
    return {"text": format_json(value) + "\n", "remarks": notices}
