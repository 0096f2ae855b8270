"""These tests change the process for good, so test_driver.py runs them in one of their own."""

import pytest

from tests.targets.cuda import stand_in


@pytest.fixture(scope="session")
def driver_folder(tmp_path_factory):
    stand_in.build(folder := tmp_path_factory.mktemp("driver"))
    return folder


@pytest.fixture(scope="session")
def _driver(driver_folder):
    from opkiln.targets.cuda import compilers

    # The stand-in runs text, not machine code.
    compilers.compile_for = lambda source, architecture: compilers.Binary(source.encode(), {})
    return stand_in.Driver(driver_folder)


@pytest.fixture(autouse=True)
def driver(_driver):
    _driver.calls.clear()
    yield _driver
    _driver.refusals.clear()
    _driver.synchronize()


@pytest.fixture(scope="session", autouse=True)
def libraries(_driver):
    from tests.targets.cuda.stand_in_arrays import Libraries

    return Libraries(_driver)
