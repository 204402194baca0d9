import pytest

from tests.support.hub import mirror_of_the_hub


@pytest.fixture
def hub(tmp_path_factory):
    with mirror_of_the_hub(tmp_path_factory.mktemp("hub")) as mirror:
        yield mirror
