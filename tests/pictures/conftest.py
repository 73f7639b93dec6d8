import pytest

from tests.pictures.kit import save_family


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """The folder of a family's tiny model."""
    root = tmp_path_factory.mktemp("families")
    return lambda name: root / name if (root / name).exists() else save_family(root / name, name)
