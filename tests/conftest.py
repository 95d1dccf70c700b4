import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start
    torch.set_num_threads(1)


def pytest_itemcollected(item):
    if item.get_closest_marker("long"):  # so that `-m "not slow"` leaves these out too
        item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="session")
def reference_dir():
    if "FACTORLENS_REFERENCE_DIR" not in os.environ:
        pytest.skip("FACTORLENS_REFERENCE_DIR does not name a folder of outside reference data")
    return Path(os.environ["FACTORLENS_REFERENCE_DIR"])


@pytest.fixture(autouse=True, scope="session")
def _leave_the_user_cache_alone(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FACTORLENS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    import matplotlib.pyplot as plt

    plt.close("all")
