import os
from pathlib import Path

import pytest
from huggingface_hub import constants
from hypothesis import settings

from quantship.locations import toolchains_folder
from quantship.recipe.model import LlamaCppSettings
from quantship.store.store import Store
from quantship.toolchains.llama_cpp import ensure_llama_cpp
from tests.support.hub import FakeHub
from tests.support.releases import SMOLLM, Session

settings.register_profile("seeded", derandomize=True, max_examples=50, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def users_toolchains():
    """The one thing that tests share with the user: a compile takes minutes."""
    return toolchains_folder()


@pytest.fixture(scope="session", autouse=True)
def _away_from_the_user(users_toolchains, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("PREFECT_", "MLFLOW_"))]:
            patch.delenv(name)
        hub = tmp_path_factory.mktemp("huggingface")
        patch.setenv("HF_HOME", str(hub))
        patch.setattr(constants, "HF_HUB_CACHE", str(hub / "hub"))
        patch.setattr(constants, "HF_TOKEN_PATH", str(hub / "token"))
        patch.setenv("DO_NOT_TRACK", "true")
        patch.setenv("QUANTSHIP_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("QUANTSHIP_TOOLCHAINS", str(tmp_path_factory.mktemp("toolchains")))
        yield


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "home")


@pytest.fixture(autouse=True)
def hub(request, monkeypatch):
    """Only a test marked `real` reaches the Hub; every other gets a stand-in."""
    if request.node.get_closest_marker("real"):
        yield None
        return
    with FakeHub() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server


@pytest.fixture(scope="session")
def llama(users_toolchains):
    """The real toolchain, linked into the tests' own folder, which also takes the forks that they build."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QUANTSHIP_TOOLCHAINS", str(users_toolchains))
        toolchain = ensure_llama_cpp(LlamaCppSettings())
    for folder in (toolchain.bin_folder.parent, toolchain.python.parents[2]):
        Path(toolchains_folder(), folder.name).symlink_to(folder)
    return toolchain


@pytest.fixture(scope="session")
def session(llama, tmp_path_factory):
    return Session(tmp_path_factory.mktemp("shared home"))


@pytest.fixture(scope="session")
def default_release(session):
    """What `make release` makes. Later tests build on its store."""
    result = session.release(SMOLLM)
    assert result.status == 0, result.stderr
    return result
