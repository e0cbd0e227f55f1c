import re

import pytest
import torch


def pytest_itemcollected(item):
    """Each type is a build of its own, and on the CPU float16 shares its code with bfloat16."""
    if re.search(r"(?<!b)float16.*\[cpu|\[cpu.*(?<!b)float16", item.name):
        item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
