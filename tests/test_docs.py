"""Runs the Python examples of the pages that describe the ops and other parts that work alone."""

import re

import pytest


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/extending.md",
        "docs/language-modelling.md",
        "docs/sparse-transformer.md",
        "docs/transducer-loss.md",
        "docs/monotonic-attention.md",
        "docs/embedding-bag.md",
        "docs/block-sparse-linear.md",
        "docs/block-sparse-attention.md",
    ],
)
def test_examples_run(page, pytestconfig):
    examples = re.findall(r"```python\n(.*?)```", (pytestconfig.rootpath / page).read_text("utf-8"), re.DOTALL)
    assert examples
    for example in examples:
        exec(example, {})
