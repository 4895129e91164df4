import os

import pytest

from tensorkiln.cli.main import main
from tensorkiln.runtime import gpu

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# The hub's client hands its timeouts to epoll, which overflows at 25 days. A longer one means no more than a day does.
for variable in {"HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"} & os.environ.keys():
    os.environ[variable] = str(min(int(os.environ[variable]), 24 * 3600))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the words in this process, and gives all that they print."""
    monkeypatch.setattr("tensorkiln.cli.run.TIMED_SECONDS", 0)

    def run(*words, status=0):
        assert main(list(map(str, words))) == status
        return "".join(capsys.readouterr())

    return run


def pytest_runtest_setup(item):
    if item.get_closest_marker("device") and not gpu.is_present():
        pytest.skip("needs an NVIDIA GPU")
