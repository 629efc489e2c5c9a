"""The classes that a log of format 2 gives, reduced to the entries that the upgrade makes.

The upgrade replays its entries here to see which class an edit meant. This copy must not follow
changes of the learner, so that a project gets the same log whichever version upgrades it.

A node is an image, or minus the id of a class that a label or an edit refers to. Each class id has
an anchor node, and belongs to the cluster of that node.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

# Edge weights, in answers.
DECISION_WEIGHT = 1e9
LABEL_WEIGHT = 0.9
IMPLIED_WEIGHT = 0.25
TOLERANCE = 1e-6

Weights = defaultdict[int, dict[int, float]]


def build_spanning_tree(weights: Weights, root: int, nodes: Collection[int]) -> dict[int, int]:
    """Return the parent of each of `nodes` that positive edges connect to `root`, breadth first."""
    parents = {root: root}
    queue = [root]
    for node in queue:
        for neighbour, weight in weights.get(node, {}).items():
            if weight > 0 and neighbour in nodes and neighbour not in parents:
                parents[neighbour] = node
                queue.append(neighbour)
    return parents


def collect_subtrees(parents: dict[int, int]) -> dict[int, list[int]]:
    """Return each node of a spanning tree with all its descendants."""
    subtrees = {node: [node] for node in parents}
    for node in reversed(parents):
        if parents[node] != node:
            subtrees[parents[node]] += subtrees[node]
    return subtrees


@dataclass(eq=False)
class Cluster:
    """Nodes, oldest first, and the class ids anchored in them. The first id is the class's."""

    nodes: dict[int, None]
    ids: list[int] = field(default_factory=list)


class Move(NamedTuple):
    gain: float
    nodes: list[int]
    target: Cluster | None


class Partition:
    """Correlation clustering by local repair, constrained by labels and edits."""

    def __init__(self) -> None:
        self.names: dict[int, str] = {}
        self._weights: Weights = defaultdict(dict)
        self._clusters: dict[int, Cluster] = {}
        self._anchors: dict[int, int] = {}
        self._merged_into: dict[int, int] = {}
        self._cannot_link = defaultdict[int, set[int]](set)
        self._implied_edges: set[frozenset[int]] = set()
        self._label_ids: dict[int, int] = {}  # by image
        self._label_counts = Counter[int]()
        self._renamed_ids: set[int] = set()
        self._pinned_images: set[int] = set()
        self._pinned_ids: set[int] = set()

    def get_class_id(self, image: int) -> int | None:
        return next(iter(self._get_cluster(image).ids), None)

    def get_current_id(self, class_id: int) -> int | None:
        """Return the id that a class has after merges, or None if it has no anchor."""
        class_id = self._resolve_id(class_id)
        return self._get_class(class_id).ids[0] if class_id in self._anchors else None

    def get_cluster_images(self, image: int) -> list[int]:
        return [node for node in self._get_cluster(image).nodes if node >= 0]

    def get_members(self, class_id: int) -> list[int]:
        """Return the images of a class, with its anchor first."""
        anchor = self._anchors[self._get_class(class_id).ids[0]]
        return sorted(self.get_cluster_images(anchor), key=lambda image: image != anchor)

    def open_class(self, class_id: int, node: int) -> None:
        self._anchors[class_id] = node
        self._get_cluster(node).ids.append(class_id)

    def add_answer(self, query: int, sample: int, is_same: bool) -> None:
        if query in self._pinned_images and self.get_class_id(sample) is not None:
            return
        if is_same:
            self._implied_edges.discard(frozenset((query, sample)))
        source = self._get_cluster(query)
        target = self._get_cluster(sample)
        is_new = not (self._weights[query] or source.ids)
        old_weight = self._weights[query].get(sample, 0)
        self._add_weight(query, sample, 1 if is_same else -1)
        if source is target and old_weight > 0 >= self._weights[query][sample]:
            self._split_cluster(source, [])
        if is_new and is_same:
            self._join_clusters(source, target)
        elif (source is target) != is_same:
            self._repair_clusters(query, sample)
        for node in list(self._weights[query]) if query in self._label_ids else ():
            if node < 0 and self._clusters[node] is not self._clusters[query]:
                self._remove_edge(query, node)

    def add_label(self, image: int, name: str, class_id: int) -> None:
        class_id = self._resolve_id(class_id)
        was_labelled = image in self._label_ids
        if was_labelled:
            old_id = self._resolve_id(self._label_ids[image])
            if self._label_counts[old_id] == 1 and old_id not in self._renamed_ids:
                self.names.pop(old_id, None)
            self._label_counts[old_id] -= 1
        self._label_ids[image] = class_id
        self._label_counts[class_id] += 1
        if class_id not in self.names:
            self._renamed_ids.discard(class_id)
            self.names[class_id] = name
        node = self._ensure_class_node(class_id)
        if image in self._pinned_images:
            return
        source = self._get_cluster(image)
        target = self._clusters[node]
        if source is not target:
            is_contradicted = (
                self._weights.get(image) and self._sum_weights(source.nodes)[target] < 0
            )
            if was_labelled or is_contradicted or not self._can_join(source.ids, target.ids):
                self._detach_image(image)
            self._join_clusters(self._clusters[image], target)
        self._implied_edges.discard(frozenset((node, image)))
        self._add_weight(image, node, max(LABEL_WEIGHT - self._weights[image].get(node, 0), 0))

    def rename_class(self, class_id: int, name: str) -> None:
        class_id = self._resolve_id(class_id)
        self._set_name(class_id, name)
        if class_id in self._anchors and self._get_class(class_id).ids[0] not in self.names:
            self._get_class(class_id).ids.sort(key=self._rank_id)

    def merge_classes(self, kept_id: int, dropped_id: int) -> None:
        kept_id = self._resolve_id(kept_id)
        dropped_id = self._resolve_id(dropped_id)
        if kept_id == dropped_id or dropped_id not in self._anchors:
            return
        node = self._ensure_class_node(kept_id)
        self._add_weight(self._ensure_class_node(dropped_id), node, DECISION_WEIGHT)
        target = self._get_class(kept_id)
        self._join_clusters(self._get_class(dropped_id), target)
        for image in self.get_cluster_images(node):
            if not self._is_imported(image):
                self._pin_image(image, kept_id)
            for neighbour, weight in list(self._weights[image].items()):
                if weight < 0 and neighbour in target.nodes:
                    self._remove_edge(image, neighbour)
        del self._anchors[dropped_id]
        target.ids = [kept_id, *(i for i in target.ids if i not in (kept_id, dropped_id))]
        self._merged_into[dropped_id] = kept_id
        self._label_counts[kept_id] += self._label_counts.pop(dropped_id, 0)
        dropped_name = self.names.pop(dropped_id, "")
        self._set_name(kept_id, self.names.get(kept_id, dropped_name))
        for other_id in self._cannot_link.pop(dropped_id, set()):
            self._cannot_link[other_id].discard(dropped_id)
            self._add_cannot_link(kept_id, other_id)

    def move_images(self, images: list[int], class_id: int, source_ids: list[int]) -> None:
        class_id = self._resolve_id(class_id)
        node = self._ensure_class_node(class_id)
        for source_id in source_ids:
            self._add_cannot_link(class_id, self._resolve_id(source_id))
        for image in images:
            if self._get_cluster(image) is not self._clusters[node]:
                self._detach_image(image)
                self._join_clusters(self._clusters[image], self._clusters[node])
            self._pin_image(image, class_id)

    def _get_cluster(self, node: int) -> Cluster:
        return self._clusters.setdefault(node, Cluster({node: None}))

    def _get_class(self, class_id: int) -> Cluster:
        return self._clusters[self._anchors[class_id]]

    def _resolve_id(self, class_id: int) -> int:
        while class_id in self._merged_into:
            class_id = self._merged_into[class_id]
        return class_id

    def _set_name(self, class_id: int, name: str) -> None:
        self._renamed_ids.add(class_id)
        self.names.pop(class_id, None)
        if name:
            self.names[class_id] = name

    def _is_decided(self, ids: list[int]) -> bool:
        return any(i in self._pinned_ids or self._label_counts[i] for i in ids)

    def _rank_id(self, class_id: int) -> tuple[bool, bool]:
        return class_id not in self.names, not self._is_decided([class_id])

    def _can_join(self, first: list[int], second: list[int]) -> bool:
        if not (first and second):
            return True
        if any(not self._cannot_link[class_id].isdisjoint(second) for class_id in first):
            return False
        names = {self.names.get(first[0]), self.names.get(second[0])} - {None}
        return self._is_decided(first) + self._is_decided(second) < (1 if len(names) == 2 else 2)

    def _add_cannot_link(self, first: int, second: int) -> None:
        if first != second:
            self._cannot_link[first].add(second)
            self._cannot_link[second].add(first)

    def _is_imported(self, image: int) -> bool:
        """Return whether only its label attaches the image to its class."""
        if image not in self._label_ids or image in self._pinned_images:
            return False
        edges = {node: frozenset((image, node)) for node in self._get_attachments(image)}
        nodes = [node for node, edge in edges.items() if edge not in self._implied_edges]
        return bool(nodes) and max(nodes) < 0

    def _get_attachments(self, node: int) -> dict[int, float]:
        """Return the node's positive edges within its cluster."""
        nodes = self._get_cluster(node).nodes
        return {n: weight for n, weight in self._weights[node].items() if weight > 0 and n in nodes}

    def _add_weight(self, first: int, second: int, weight: float) -> None:
        total = self._weights[first].get(second, 0) + weight
        self._weights[first][second] = self._weights[second][first] = total

    def _remove_edge(self, first: int, second: int) -> None:
        del self._weights[first][second], self._weights[second][first]

    def _sum_weights(self, nodes: Collection[int]) -> defaultdict[Cluster, float]:
        """Return the total weight between `nodes` and the other nodes of each cluster."""
        inside = set(nodes)
        totals = defaultdict[Cluster, float](float)
        for node in nodes:
            for neighbour, weight in self._weights.get(node, {}).items():
                if neighbour not in inside:
                    totals[self._clusters[neighbour]] += weight
        return totals

    def _pin_image(self, image: int, class_id: int) -> None:
        self._add_weight(image, self._anchors[class_id], DECISION_WEIGHT)
        self._implied_edges.discard(frozenset((self._anchors[class_id], image)))
        self._pinned_images.add(image)
        self._pinned_ids.add(class_id)

    def _ensure_class_node(self, class_id: int) -> int:
        """Make the class's own node its anchor, and return that node."""
        node = -class_id
        anchor = self._anchors.get(class_id)
        if anchor is not None and anchor >= 0 and self._clusters[anchor].ids[0] != class_id:
            self._clusters[anchor].ids.remove(class_id)
            anchor = None
        if anchor is None:
            self.open_class(class_id, node)
        elif anchor != node:
            self._join_clusters(self._get_cluster(node), self._clusters[anchor])
            old_weight = self._weights[node].get(anchor, 0)
            self._add_weight(node, anchor, IMPLIED_WEIGHT - min(old_weight, 0))
            self._implied_edges.add(frozenset((node, anchor)))
            self._anchors[class_id] = node
        return node

    def _join_clusters(self, source: Cluster, target: Cluster) -> None:
        if source is not target:
            if source.ids:
                target.ids = sorted(target.ids + source.ids, key=self._rank_id)
            target.nodes |= source.nodes
            self._clusters |= dict.fromkeys(source.nodes, target)

    def _remove_from_cluster(self, image: int) -> None:
        del self._clusters.pop(image).nodes[image]
        self._get_cluster(image)

    def _detach_image(self, image: int) -> None:
        """Remove an image and its edges. Its cluster stays connected, and keeps its ids."""
        cluster = self._get_cluster(image)
        attachments = self._get_attachments(image)
        implied = [n for n in self._weights[image] if frozenset((image, n)) in self._implied_edges]
        old_neighbours = {node: set(self._weights[node]) for node in implied}
        for neighbour in list(self._weights[image]):
            self._remove_edge(image, neighbour)
        successor = min(attachments, key=lambda node: node >= 0, default=None)
        for node, weight in attachments.items():
            if successor is not None and node != successor:
                old_weight = self._weights[node].get(successor, 0)
                self._add_weight(node, successor, weight - min(old_weight, 0))
        if successor is None and cluster.ids:
            successor = -cluster.ids[0]
            cluster.nodes[successor] = None
            self._clusters[successor] = cluster
        for class_id in cluster.ids:
            if successor is not None and self._anchors[class_id] == image:
                self._anchors[class_id] = successor
        self._remove_from_cluster(image)
        for node, neighbours in old_neighbours.items():
            self._implied_edges.discard(frozenset((image, node)))
            new_neighbours = self._weights[node].keys() - neighbours
            self._implied_edges.update(frozenset((node, other)) for other in new_neighbours)

    def _is_leaf(self, node: int) -> bool:
        is_anchor = any(self._anchors[i] == node for i in self._clusters[node].ids)
        return len(self._get_attachments(node)) <= 1 and not is_anchor

    def _repair_clusters(self, query: int, sample: int) -> None:
        """Apply the best move around each violated edge, until none improves the clustering."""
        violated = [(query, sample)]
        while violated:
            if (move := self._find_best_move(*violated.pop())) is None:
                continue
            first = move.nodes[0]
            source = self._clusters[first]
            if len(move.nodes) == 1 < len(source.nodes) and self._is_leaf(first):
                self._remove_from_cluster(first)
            elif len(move.nodes) < len(source.nodes):
                self._split_cluster(source, move.nodes, ids_stay=move.target is not None)
            if move.target is not None:
                self._join_clusters(self._clusters[first], move.target)
            violated += [
                (node, neighbour)
                for node in move.nodes
                for neighbour, weight in self._weights[node].items()
                if weight and (self._clusters[node] is self._clusters[neighbour]) != (weight > 0)
            ]

    def _find_best_move(self, query: int, sample: int) -> Move | None:
        if query >= 0 and self._is_leaf(query) and (moves := list(self._iter_moves([query]))):
            return max(moves, key=lambda move: move.gain)
        subsets = (nodes for node in (query, sample) for nodes in self._iter_subsets(node))
        moves = [move for nodes in subsets for move in self._iter_moves(nodes)]
        return max(moves, key=lambda move: round(move.gain, 4), default=None)

    def _iter_subsets(self, node: int) -> Iterator[list[int]]:
        """Yield the subtrees that contain `node`, smallest first, and then `node` alone."""
        cluster = self._clusters[node]
        root = self._anchors[cluster.ids[0]] if cluster.ids else next(iter(cluster.nodes))
        parents = build_spanning_tree(self._weights, root, cluster.nodes)
        subtrees = collect_subtrees(parents)
        ancestor = node
        yield subtrees[node]
        while ancestor != root:
            ancestor = parents[ancestor]
            yield subtrees[ancestor]
        yield [node]

    def _iter_moves(self, nodes: list[int]) -> Iterator[Move]:
        source = self._clusters[nodes[0]]
        totals = self._sum_weights(nodes)
        source_weight = totals.pop(source, 0)
        is_whole = len(nodes) == len(source.nodes)
        if not is_whole and nodes[0] < 0 and len(nodes) == 1:
            return
        ids = source.ids if is_whole else [i for i in source.ids[1:] if self._anchors[i] in nodes]
        for target, weight in totals.items():
            if weight > max(source_weight, 0) + TOLERANCE and self._can_join(ids, target.ids):
                yield Move(weight - source_weight, nodes, target)
        if source_weight <= TOLERANCE and not is_whole:
            yield Move(-source_weight, nodes, None)

    def _split_cluster(self, cluster: Cluster, cut: list[int], ids_stay: bool = False) -> None:
        """Separate `cut`, and divide the rest into its connected components."""
        remaining = set(cluster.nodes).difference(cut)
        components = []
        for node in cluster.nodes:
            if node in remaining:
                components.append(set(build_spanning_tree(self._weights, node, remaining)))
                remaining -= components[-1]
        if cluster.ids and (anchor := self._anchors[cluster.ids[0]]) >= 0:
            options = components if ids_stay or not cut else [*components, set(cut)]
            other_anchors = {self._anchors[i] for i in cluster.ids[1:]} - {anchor}
            eligible = [c for c in options if anchor in c or other_anchors.isdisjoint(c)]
            largest = max(eligible or options, key=lambda nodes: (len(nodes), anchor in nodes))
            if anchor not in largest:
                self._anchors[cluster.ids[0]] = next(n for n in cluster.nodes if n in largest)
        for component in (*components, set(cut)):
            ids = [class_id for class_id in cluster.ids if self._anchors[class_id] in component]
            nodes = {node: None for node in cluster.nodes if node in component}
            self._clusters |= dict.fromkeys(component, Cluster(nodes, ids))
