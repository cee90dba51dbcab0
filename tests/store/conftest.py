from tests.support.postgres import store_url  # noqa: F401
