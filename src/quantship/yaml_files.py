"""Limits for YAML from outside. A few lines of aliases can stand for more nodes than any memory holds."""

import yaml

MOST_YAML_BYTES, _MOST_NODES, _MOST_DEPTH = 2 << 20, 200_000, 64


def require_modest(text: str) -> None:
    """Raises as the parser does. It expands nothing."""
    above: list[tuple[str | None, int]] = []
    sizes: dict[str | None, int] = {}
    nodes = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.AliasEvent):
            is_inside_itself = any(anchor == event.anchor for anchor, _ in above)
            nodes += _MOST_NODES + 1 if is_inside_itself else sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = above.pop()
            sizes[anchor] = nodes - before
        elif isinstance(event, yaml.NodeEvent):
            above += [(event.anchor, nodes)] if isinstance(event, yaml.CollectionStartEvent) else []
            nodes += 1
        if nodes > _MOST_NODES or len(above) > _MOST_DEPTH:
            excess = (
                f"{_MOST_NODES:,} values, with its aliases written out"
                if nodes > _MOST_NODES
                else f"{_MOST_DEPTH} levels"
            )
            raise TooLargeError(problem=f"it has over {excess}", problem_mark=event.start_mark)  # type: ignore[arg-type]


class TooLargeError(yaml.MarkedYAMLError):
    pass
