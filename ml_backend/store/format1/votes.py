"""The classes that format 1 derived from its log. It stored neither their members nor the live ids.

This copy of its clustering is frozen: a change would give upgraded classes other ids and names.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from ml_backend.store.format1.partition import Weights, build_spanning_tree, collect_subtrees

# Edge weights, in answers. An edit's is its margin over all votes against it.
LABEL_WEIGHT = 3.0
EDIT_WEIGHT = 5.0


class Fact(NamedTuple):
    """A row of format 1's log. Images are source task ids."""

    origin: str
    owner: int
    kind: str
    image: int
    sample: int | None
    same: int | None
    weight: float
    name: str | None
    withdrawn: bool


class FinalClass(NamedTuple):
    images: list[int]  # the confirmed ones, or else the founder
    name: str | None


def compute_final_classes(
    facts: Iterable[Fact], founders: dict[int, int], provisional: Iterable[int]
) -> dict[int, FinalClass]:
    """Return the classes that format 1 last showed, by id. `founders` maps images to class ids."""
    clustering = VoteClustering()
    label_nodes: dict[str, int] = {}
    image_names: dict[int, str] = {}
    singletons = set(provisional)
    for fact in facts:
        if fact.sample is not None and fact.same is not None:
            clustering.add_vote(fact.image, fact.sample, fact.weight if fact.same else -fact.weight)
            if not fact.same and fact.weight >= EDIT_WEIGHT:
                singletons |= {fact.image, fact.sample}
        elif fact.kind == "label" and fact.name:
            node = label_nodes.setdefault(fact.name, -1 - len(label_nodes))
            clustering.add_vote(fact.image, node, LABEL_WEIGHT)
            clustering.named_nodes.add(node)
        elif fact.kind == "name":
            image_names.pop(fact.image, None)
            clustering.named_nodes.discard(fact.image)
            if fact.name:
                image_names[fact.image] = fact.name
                clustering.named_nodes.add(fact.image)
    names = {clustering.get_anchor(node): name for name, node in label_nodes.items()}
    names |= {clustering.get_anchor(image): name for image, name in image_names.items()}
    return {
        class_id: FinalClass([node for node in members if node >= 0], names.get(image))
        for image, class_id in founders.items()
        if (members := clustering.get_members(image))[0] == image
        if len(members) > 1 or image in singletons or image in names
    }


class Move(NamedTuple):
    gain: float
    nodes: list[int]  # the first becomes their anchor if there is no target
    target: int | None  # the anchor of the cluster that they join


class VoteClustering:
    """Correlation clustering by local repair. The same votes in order give the same clusters.

    A cluster is identified by its anchor, one of its images. Negative nodes stand for labels, and
    only an edit puts two of them into one cluster.
    """

    def __init__(self) -> None:
        self.named_nodes: set[int] = set()
        self._weights: Weights = defaultdict(dict)
        self._anchors: dict[int, int] = {}
        self._members: dict[int, list[int]] = {}

    def get_anchor(self, node: int) -> int:
        return self._anchors.get(node, node)

    def get_members(self, node: int) -> list[int]:
        """Return the nodes of the cluster of `node`, with its anchor first."""
        return self._members.get(self.get_anchor(node), [node])

    def add_vote(self, query: int, sample: int, weight: float) -> None:
        """Add a vote, and apply the best move around each violated edge until none improves."""
        total = self._weights[query].get(sample, 0) + weight
        self._weights[query][sample] = self._weights[sample][query] = total
        violated = [(query, sample)] if self._is_violated(query, sample, weight) else []
        while violated:
            moves = self._iter_moves(*violated.pop())
            if move := max(moves, key=lambda move: move.gain, default=None):
                self._apply_move(move)
                violated += [
                    (node, neighbour)
                    for node in move.nodes
                    for neighbour, edge_weight in self._weights[node].items()
                    if edge_weight and self._is_violated(node, neighbour, edge_weight)
                ]

    def _is_violated(self, first: int, second: int, weight: float) -> bool:
        return (self.get_anchor(first) == self.get_anchor(second)) != (weight > 0)

    def _sum_weights(self, nodes: Collection[int]) -> dict[int, float]:
        """Return the total weight between `nodes` and the rest of each cluster, by anchor."""
        inside = set(nodes)
        totals = defaultdict[int, float](float)
        for node in nodes:
            for neighbour, weight in self._weights.get(node, {}).items():
                if neighbour not in inside:
                    totals[self.get_anchor(neighbour)] += weight
        return totals

    def _iter_moves(self, query: int, sample: int) -> Iterator[Move]:
        """Yield the improving moves around an edge, those of `query` first."""
        for nodes in self._iter_subsets(query, sample):
            totals = self._sum_weights(nodes)
            source = self.get_anchor(nodes[0])
            source_weight = totals.pop(source, 0)
            for target, weight in totals.items():
                if weight > max(source_weight, 0) and self._can_join(nodes, target):
                    yield Move(weight - source_weight, nodes, target)
            # Equal yes and no votes separate the nodes from their cluster.
            if source_weight <= 0 and len(nodes) < len(self.get_members(source)):
                yield Move(-source_weight, nodes, None)

    def _can_join(self, nodes: list[int], target: int) -> bool:
        is_edit = nodes[0] >= 0 and self._weights[nodes[0]].get(target, 0) >= EDIT_WEIGHT
        return is_edit or min(nodes) >= 0 or min(self.get_members(target)) >= 0

    def _iter_subsets(self, query: int, sample: int) -> Iterator[list[int]]:
        """Yield the sets of nodes that may move: each end of the edge, and subtrees with it."""
        for node in (query, sample):
            if node not in self._anchors:
                yield [node]
                if len(self._weights[node]) == 1 and node >= 0:
                    return  # It follows its only vote.
                continue
            members = set(self.get_members(node))
            parents = build_spanning_tree(self._weights, self.get_anchor(node), members)
            yield from (nodes for nodes in collect_subtrees(parents).values() if node in nodes)
            yield [node]

    def _apply_move(self, move: Move) -> None:
        source = self.get_members(move.nodes[0])
        is_whole = len(source) == len(move.nodes)
        moved = set(move.nodes)
        self._rebuild_clusters([node for node in source if node not in moved], dissolved=source)
        if move.target is None:
            self._rebuild_clusters(move.nodes)
            return
        target = self.get_members(move.target)
        keeps_anchor = is_whole and self._is_named(source) and not self._is_named(target)
        if target[0] < 0 or keeps_anchor:
            self._rebuild_clusters(move.nodes + target, dissolved=target)
        else:
            self._members[target[0]] = target
            target += move.nodes
            self._anchors |= dict.fromkeys([target[0], *move.nodes], target[0])

    def _is_named(self, nodes: list[int]) -> bool:
        return not self.named_nodes.isdisjoint(nodes)

    def _rebuild_clusters(self, nodes: list[int], dissolved: Collection[int] = ()) -> None:
        """Dissolve one cluster, and cluster `nodes` into their connected components."""
        for anchor in {self._anchors.pop(node, node) for node in dissolved}:
            self._members.pop(anchor, None)
        remaining = set(nodes)
        for root in nodes:
            if root >= 0 and root in remaining:
                members = list(build_spanning_tree(self._weights, root, remaining))
                remaining.difference_update(members)
                if len(members) > 1:
                    self._members[root] = members
                    self._anchors |= dict.fromkeys(members, root)
