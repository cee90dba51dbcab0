"""Fixtures that parametrize a test by client API and by streaming mode."""

import pytest

from tests.support.dialogues import DIALOGUES


@pytest.fixture(params=list(DIALOGUES))
def dialogue_class(request):
    return DIALOGUES[request.param]


@pytest.fixture(params=[False, True], ids=["non_streaming", "streamed"])
def streamed(request):
    return request.param
