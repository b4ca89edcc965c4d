from contextlib import closing

import pytest

from tests.support.inputs import Door


@pytest.fixture(scope="module")
def door():
    with closing(Door()) as opened:
        yield opened
