"""A setting that names data takes one name or a list of them."""

from collections.abc import Sequence

Sources = str | Sequence[str]


def source_names(sources: Sources) -> list[str]:
    return [str(source) for source in (sources if isinstance(sources, list | tuple) else [sources])]
