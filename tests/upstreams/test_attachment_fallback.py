"""Memory behavior of the attachment fallback."""

import gc
import weakref
from contextlib import suppress

import pytest

from compactd.apis.http_errors import parse_upstream_error
from compactd.engine.clock import SYSTEM_CLOCK
from compactd.errors import UpstreamError
from compactd.upstreams.attachment_fallback import AttachmentFallback
from tests.support.messages import make_assistant_message, make_image_block, make_user_message


class WeaklyReferenceableBody(dict):
    pass


@pytest.mark.parametrize("rejection_count", [1, 2], ids=["retry succeeds", "retry fails"])
def test_send_releases_request_without_garbage_collection(rejection_count):
    statuses = [400] * rejection_count

    def send_body(_body):
        yield from ()
        if statuses:
            raise parse_upstream_error(statuses.pop(), {}, b"image input is not supported")

    body = WeaklyReferenceableBody(
        messages=[
            make_user_message(make_image_block()),
            make_assistant_message("OK"),
            make_user_message("Next"),
        ]
    )
    body_reference = weakref.ref(body)
    gc.disable()
    try:
        with suppress(UpstreamError):
            list(AttachmentFallback(SYSTEM_CLOCK).send_request_with_fallback(body, send_body))
        del body
        assert statuses == []
        assert body_reference() is None
    finally:
        gc.enable()
