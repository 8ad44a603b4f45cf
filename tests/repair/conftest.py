import pytest


@pytest.fixture(autouse=True)
def home(session_home):
    """These tests share one, so that a layer which no fault touches is measured once."""
