import os
import zlib


def pytest_collection_modifyitems(config, items):
    """With OPKILN_TEST_SAMPLE=n, keep about one test in n, and always the same ones."""
    if (step := int(os.environ.get("OPKILN_TEST_SAMPLE", "1"))) > 1:
        dropped = {item for item in items if zlib.crc32(item.nodeid.encode()) % step}
        config.hook.pytest_deselected(items=list(dropped))
        items[:] = [item for item in items if item not in dropped]
