"""The name of a request's pipeline, and the row that each span's own time goes to."""

import functools
from typing import Final

from stagewatch_collector.attribution import dialects
from stagewatch_collector.attribution.node import Node
from stagewatch_collector.attribution.repair import is_stand_in
from stagewatch_collector.model.span import SERVER
from stagewatch_collector.model.summary import INCOMPLETE, Path, RowKey

MAX_DEPTH: Final = 12
MAX_PATHS: Final = 200  # in one request
OTHER: Final = RowKey(("(other)",), "other", None)


def naming_span(nodes: list[Node]) -> Node:
    """The outermost pipeline; else the root, or what stands alone under a stand-in for it."""
    pipelines = [node for node in nodes if node.kind == "pipeline"]
    if pipelines:
        return min(pipelines, key=lambda node: node.depth)
    root = nodes[0]
    if not is_stand_in(root):
        return root
    entries = [node for node in root.children if not node.span.parent_id or node.span.otel_kind == SERVER]
    if entries:
        return max(entries, key=lambda node: node.end - node.start)
    # A lone leaf, or a retrieval of ours, is more likely part of a request that is still running.
    only = root.children[0]
    is_whole = only.children and (not only.own or only.kind in ("other", "agent"))
    return only if is_whole and len(root.children) == 1 else root


def pipeline_name(naming: Node) -> str:
    if is_stand_in(naming):
        return str(naming.children[0].span.resource.get("service.name", "unknown"))[:180] + INCOMPLETE
    return naming.name


def is_plumbing(node: Node) -> bool:
    if node.own:
        return False
    is_inner = node.span.otel_kind != SERVER
    return node.name.endswith(dialects.PLUMBING_ENDINGS) or (
        is_inner and node.span.scope in dialects.PLUMBING_SCOPES
    )


def assign_keys(nodes: list[Node], naming: Node, parts: dict[Node, Node], warnings: list[str]) -> list[Node]:
    """Set each node's key, and return the nodes that are stages."""
    frame = {naming, nodes[0]}
    if naming.depth > 1:
        frame.update(node for node in naming.ancestors() if not node.own or node.span.otel_kind == SERVER)
    stages = []
    paths: set[Path] = set()
    overflowed = False
    for node in nodes:
        parent = node.parent
        if node.call is None and (node in frame or node in parts or (not node.own and is_plumbing(node))):
            if parent is not None:
                node.key = parent.key
            continue
        key = _key_below(parent.key.path if parent else (), node.name, node.kind)
        if len(nodes) > MAX_PATHS:
            if len(paths) < MAX_PATHS or key.path in paths:
                paths.add(key.path)
            else:
                key, overflowed = OTHER, True
        node.key = key
        stages.append(node)
    if overflowed:
        warnings.append(
            f"There are over {MAX_PATHS} paths; the rest are shown as one. Keep ids out of span names."
        )
    return stages


@functools.lru_cache(maxsize=4_096)
def _key_below(above: Path, name: str, kind: str) -> RowKey:
    if name in above:  # recursion
        return RowKey(above[: above.index(name) + 1], kind, None)
    return RowKey((*above, name) if len(above) < MAX_DEPTH else (*above[:-1], *OTHER.path), kind, None)
