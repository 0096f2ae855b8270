import gc
import os
import signal

import pytest

# Two test processes share the cores, so a thread that spins takes time from the other one.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    """No test meets the user's cache, nor do the processes that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPKILN_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("OPKILN_VERIFY", "1")
        patch.delenv("OPKILN_CACHE_MEGABYTES", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _ctrl_c_interrupts():
    """A shell's background job ignores SIGINT, which the tests of Ctrl-C send."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _quick_collections():
    """The modules and the tests themselves are millions of objects, and none becomes garbage."""
    gc.freeze()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """An empty cache folder of the test's own."""
    monkeypatch.setenv("OPKILN_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
