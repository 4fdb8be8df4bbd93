from tests.cli.conftest import own_cache, project  # noqa: F401
