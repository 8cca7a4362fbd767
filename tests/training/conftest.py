import pytest


@pytest.fixture(params=["default"])
def regime(request):
    """The size thresholds and the back end under which our layers run."""
    return request.param
