"""Fixtures for tests that need a database. Import them by name into a test module or a conftest."""

import os
import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit

import pytest


@contextmanager
def create_database():
    """Yield the URL of an empty PostgreSQL database. Skip the test if `TEST_POSTGRES_URL` is unset."""
    server_url = os.environ.get("TEST_POSTGRES_URL") or pytest.skip("TEST_POSTGRES_URL is not set")
    import psycopg

    name = f"test_{secrets.token_hex(8)}"
    with psycopg.connect(server_url, autocommit=True) as admin_connection:
        admin_connection.execute(f"CREATE DATABASE {name}")
        try:
            yield urlsplit(server_url)._replace(path=f"/{name}").geturl()
        finally:
            admin_connection.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@pytest.fixture
def postgres_url():
    with create_database() as url:
        yield url


@pytest.fixture(params=["sqlite", "postgresql"])
def store_url(request, tmp_path):
    """Yield the URL of an empty store, once per database backend."""
    if request.param == "sqlite":
        yield f"sqlite:///{tmp_path / 'store.db'}"
    else:
        with create_database() as url:
            yield url
