"""Tests for extracting paths, symbol names and IDs from text."""

from compactd.inspector.identifiers import extract_identifiers, is_path


def test_extract_identifiers_returns_paths_names_and_ids_only():
    extracted = extract_identifiers(
        "See ./src/app.py, README.md and self.maxRetries for ENG-1234, e.g. and/or plain words."
    )
    assert extracted == {"src/app.py", "README.md", "maxRetries", "ENG-1234"}
    assert set(filter(is_path, extracted)) == {"src/app.py", "README.md"}


def test_extract_identifiers_expands_abbreviated_record_path():
    assert "/srv/shop/cart/views.py" in extract_identifiers(
        "Title\nIn paths, …/ stands for /srv/shop/\n- …/cart/views.py"
    )
