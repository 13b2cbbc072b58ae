"""Two workers under our strategy, shared by the tests of a file."""

import pytest

from tests.distribute.ranking import cluster_of


@pytest.fixture(scope="module")
def two():
    with cluster_of(2) as workers:
        yield workers
