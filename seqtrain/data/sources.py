"""A setting that names data takes one name or a list of them. A split also takes named sets of those."""

from collections.abc import Mapping, Sequence

Sources = str | Sequence[str]
Sets = Sources | Mapping[str, Sources]


def source_names(sources: Sets) -> list[str]:
    if isinstance(sources, Mapping):
        return [name for members in sources.values() for name in source_names(members)]
    return [str(source) for source in (sources if isinstance(sources, list | tuple) else [sources])]
