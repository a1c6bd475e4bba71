import functools

import pytest

from tests.support.endings import end


@pytest.fixture(scope="session")
def ended(tmp_path_factory):
    """Gives the run that ends in the named way, made on first use. Tests must not change it."""
    return functools.cache(lambda name: end(name, tmp_path_factory.mktemp("ended")))
