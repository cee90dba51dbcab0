"""Tests that the generated pages in docs/reference match the source."""

import pytest

from scripts import generate_api_reference, generate_cli_reference


@pytest.mark.parametrize(
    "page", [generate_api_reference.PAGE, generate_cli_reference.PAGE], ids=["api", "cli"]
)
def test_generated_page_matches_source(page):
    actual = page.path.read_text(encoding="utf-8")
    assert actual == page.render(), f"{page.path.name} is out of date. Run: {page.regenerate_command}"
