import pytest
from compiling import build_probe


@pytest.fixture(scope="session")
def probe(tmp_path_factory):
    """The C extension of probe.c."""
    return build_probe(tmp_path_factory.mktemp("probe"))
