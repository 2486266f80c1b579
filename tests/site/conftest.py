import shutil

import pytest
from support import write_shapes

import afield


@pytest.fixture(scope="session")
def original_site(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    write_shapes(folder / "images", {"dim": (75, 70, 20)}, per_class=50, seed=5)
    afield.Site.create(trained, folder / "images", folder / "site", progress=False)
    return folder


@pytest.fixture
def site(original_site, tmp_path):
    """A site of 150 shapes with no labels. Its images are in ../images/dim/CLASS."""
    shutil.copytree(original_site, tmp_path, dirs_exist_ok=True)
    return afield.Site(tmp_path / "site")
