"""Correlation clustering of rows by weighted votes, with the class ids of each cluster."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from itertools import islice

TIE_TOLERANCE = 1e-6


@dataclass(eq=False, slots=True)
class Cluster:
    """Nodes that positive votes connect, in insertion order.

    A cluster has several `ids` if answers joined classes. The first is the primary id. The others
    return to their own rows if the cluster is split again.
    """

    nodes: dict[int, None]
    ids: list[int] = field(default_factory=list)

    @property
    def rows(self) -> Iterator[int]:
        return (node for node in self.nodes if node >= 0)


@dataclass(frozen=True)
class LocalMove:
    """A move of `nodes` to `target`, or to a new cluster, and its `gain` in agreeing weight."""

    gain: float
    nodes: list[int]
    target: Cluster | None


class CorrelationClustering:
    """Incremental correlation clustering by local search, deterministic for a sequence of votes.

    A node is a row, or the negated id of a class that labels or decisions refer to. Each class id
    has an *anchor* node, and belongs to that node's cluster. After a split, the anchor moves to the
    largest component.

    Args:
        may_join: Given the ids of two clusters, returns whether they may be joined.
        rank: The sort key for the ids of joined clusters.
    """

    def __init__(
        self, may_join: Callable[[list[int], list[int]], bool], rank: Callable[[int], int]
    ) -> None:
        self.votes: defaultdict[int, dict[int, float]] = defaultdict(dict)
        self.anchor_nodes: dict[int, int] = {}
        # The nodes whose class or votes changed. The caller clears this set.
        self.changed_nodes: set[int] = set()
        # Incremented when a cluster's ids change, or it gains its first row or loses its last.
        self.version = 0
        self.cluster_by_node: dict[int, Cluster] = {}
        self._may_join = may_join
        self._get_id_rank = rank

    def get_cluster(self, node: int) -> Cluster:
        """Return the cluster of `node`, creating a singleton if the node is new."""
        if node not in self.cluster_by_node:
            self.cluster_by_node[node] = Cluster({node: None})
        return self.cluster_by_node[node]

    def add_id(self, class_id: int, node: int) -> None:
        """Add `class_id` to the cluster of `node`, with that node as its anchor."""
        self.anchor_nodes[class_id] = node
        cluster = self.get_cluster(node)
        self.set_ids(cluster, [*cluster.ids, class_id])

    def remove_id(self, class_id: int) -> None:
        cluster = self.cluster_by_node[self.anchor_nodes.pop(class_id)]
        self.set_ids(cluster, [other for other in cluster.ids if other != class_id])

    def set_ids(self, cluster: Cluster, ids: list[int]) -> None:
        if ids[:1] != cluster.ids[:1]:
            self.changed_nodes.update(cluster.nodes)
        if ids != cluster.ids:
            self.version += 1
        cluster.ids = ids

    def sum_external_votes(self, nodes: Collection[int]) -> dict[Cluster, float]:
        """Sum the weights of the edges that leave `nodes`, by the cluster that they reach."""
        node_set = set(nodes)
        net_votes = defaultdict[Cluster, float](float)
        for node in nodes:
            for other, weight in self.votes.get(node, {}).items():
                if other not in node_set:
                    net_votes[self.cluster_by_node[other]] += weight
        return net_votes

    def add_edge(self, node: int, other: int, weight: float) -> None:
        """Add `weight` to the edge between two nodes, without changing any cluster."""
        total = self.votes[node].get(other, 0) + weight
        self.votes[node][other] = self.votes[other][node] = total
        self.changed_nodes.add(node)
        self.changed_nodes.add(other)

    def remove_edge(self, node: int, other: int) -> None:
        del self.votes[node][other], self.votes[other][node]
        self.changed_nodes.update((node, other))

    def add_vote(self, query: int, sample: int, weight: float) -> None:
        """Add `weight` to the edge between two rows, and repair the clusters around it."""
        source = self.get_cluster(query)
        target = self.get_cluster(sample)
        is_new = not (self.votes[query] or source.ids)
        previous_weight = self.votes[query].get(sample, 0)
        self.add_edge(query, sample, weight)
        if source is target and previous_weight > 0 >= previous_weight + weight:
            self._split_cluster(source, [])  # That edge may have kept the cluster connected.
        if is_new and weight > 0:
            self.merge_clusters(source, target)
        elif (source is target) != (weight > 0):
            self._repair_clusters(query, sample)

    def merge_clusters(self, cluster: Cluster, target: Cluster) -> None:
        """Move the nodes and ids of `cluster` into `target`."""
        if cluster is target:
            return
        if cluster.ids:
            self.version += 1
            self.set_ids(target, sorted(target.ids + cluster.ids, key=self._get_id_rank))
        if next(target.rows, None) is None:
            self.version += 1
        target.nodes |= cluster.nodes
        for node in cluster.nodes:
            self.cluster_by_node[node] = target
        self.changed_nodes.update(cluster.nodes)

    def detach_row(self, row: int) -> None:
        """Remove `row` and its edges. Its cluster stays connected, and keeps its ids."""
        cluster = self.get_cluster(row)
        positive_edges = {
            node: weight
            for node, weight in self.votes[row].items()
            if weight > 0 and node in cluster.nodes
        }
        for other in list(self.votes[row]):
            self.remove_edge(row, other)
        # One neighbour inherits the row's positive edges and ids: a class node, if there is one.
        successor = min(positive_edges, key=lambda node: node >= 0, default=None)
        for other, weight in positive_edges.items():
            if successor is not None and other != successor:
                self.add_edge(
                    other, successor, weight - min(self.votes[other].get(successor, 0), 0)
                )
        if successor is None and cluster.ids:  # The class remains, without rows.
            successor = -cluster.ids[0]
            cluster.nodes[successor] = None
            self.cluster_by_node[successor] = cluster
        for class_id in cluster.ids:
            if successor is not None and self.anchor_nodes[class_id] == row:
                self.anchor_nodes[class_id] = successor
        self._isolate_row(row)

    def iter_subtrees(self, node: int) -> Iterator[list[int]]:
        """Yield the subtree of `node` in its cluster's spanning tree, then each ancestor's."""
        cluster = self.cluster_by_node[node]
        root = self.anchor_nodes[cluster.ids[0]] if cluster.ids else next(iter(cluster.nodes))
        parents = self._build_spanning_tree(root, cluster.nodes)
        subtrees = {member: [member] for member in parents}
        for member in reversed(parents):
            if member != root:
                subtrees[parents[member]] += subtrees[member]
        yield subtrees[node]
        while node != root:
            node = parents[node]
            yield subtrees[node]

    def is_leaf(self, row: int) -> bool:
        """Return whether `row` is no anchor, and has at most one positive edge in its cluster."""
        cluster = self.cluster_by_node[row]
        degree = sum(
            weight > 0 and node in cluster.nodes for node, weight in self.votes[row].items()
        )
        return degree <= 1 and all(self.anchor_nodes[class_id] != row for class_id in cluster.ids)

    def _build_spanning_tree(self, root: int, allowed_nodes: Collection[int]) -> dict[int, int]:
        """Return each node's parent in a breadth-first search along positive edges."""
        parents = {root: root}
        order = [root]
        for node in order:
            for other, weight in self.votes.get(node, {}).items():
                if weight > 0 and other in allowed_nodes and other not in parents:
                    parents[other] = node
                    order.append(other)
        return parents

    def _repair_clusters(self, query: int, sample: int) -> None:
        """Apply local moves, starting at the edge (query, sample), until none gains weight."""
        violated_edges = [(query, sample)]
        while violated_edges:
            if move := self._find_best_move(*violated_edges.pop()):
                self._apply_move(move)
                violated_edges += self._find_violated_edges(move.nodes)

    def _find_best_move(self, query: int, sample: int) -> LocalMove | None:
        """Return the move with the highest gain. On equal gains, prefer moving `query`."""
        if query >= 0 and self.is_leaf(query) and (moves := list(self._iter_moves([query]))):
            return max(moves, key=lambda move: move.gain)
        subsets = (
            nodes for node in (query, sample) for nodes in (*self.iter_subtrees(node), [node])
        )
        moves = [move for nodes in subsets for move in self._iter_moves(nodes)]
        return max(moves, key=lambda move: round(move.gain, 4), default=None)

    def _iter_moves(self, nodes: list[int]) -> Iterator[LocalMove]:
        source = self.cluster_by_node[nodes[0]]
        net_votes = self.sum_external_votes(nodes)
        cut_weight = net_votes.pop(source, 0)
        is_whole_cluster = len(nodes) == len(source.nodes)
        if not is_whole_cluster and nodes[0] < 0 and len(nodes) == 1:
            return  # A class node cannot move without its rows.
        ids = (
            source.ids
            if is_whole_cluster
            else [i for i in source.ids[1:] if self.anchor_nodes[i] in nodes]
        )
        for target, weight in net_votes.items():
            if weight > max(cut_weight, 0) + TIE_TOLERANCE and self._may_join(ids, target.ids):
                yield LocalMove(weight - cut_weight, nodes, target)
        # Equal yes and no votes split the cluster: a merge is cheaper to repair than a mixed class.
        if cut_weight <= TIE_TOLERANCE and not is_whole_cluster:
            yield LocalMove(-cut_weight, nodes, None)

    def _find_violated_edges(self, nodes: list[int]) -> list[tuple[int, int]]:
        return [
            (node, other)
            for node in nodes
            for other, weight in self.votes[node].items()
            if weight
            and (self.cluster_by_node[node] is self.cluster_by_node[other]) != (weight > 0)
        ]

    def _apply_move(self, move: LocalMove) -> None:
        first_node = move.nodes[0]
        source = self.cluster_by_node[first_node]
        if len(move.nodes) == 1 < len(source.nodes) and self.is_leaf(first_node):
            self._isolate_row(first_node)
        elif len(move.nodes) < len(source.nodes):
            self._split_cluster(source, move.nodes, keep_id=move.target is not None)
        if move.target is not None:
            self.merge_clusters(self.cluster_by_node[first_node], move.target)

    def _isolate_row(self, row: int) -> None:
        cluster = self.cluster_by_node[row]
        del cluster.nodes[row]
        self.cluster_by_node[row] = Cluster({row: None})
        self.changed_nodes.add(row)
        first_row = next(cluster.rows, None)
        if first_row is None:
            self.version += 1
        else:
            self.changed_nodes.add(first_row)

    def _split_cluster(self, cluster: Cluster, nodes: list[int], keep_id: bool = False) -> None:
        """Split `cluster` into `nodes` and the connected components of the remainder.

        With `keep_id`, the primary id stays with the remainder.
        """
        unvisited = set(cluster.nodes).difference(nodes)
        components = []
        for node in cluster.nodes:
            if node in unvisited:
                components.append(set(self._build_spanning_tree(node, unvisited)))
                unvisited -= components[-1]
        if cluster.ids and self.anchor_nodes[cluster.ids[0]] >= 0:
            candidates = components if keep_id or not nodes else [*components, set(nodes)]
            self._move_anchor(cluster, candidates)
        for component in (*components, set(nodes)):
            ids = [class_id for class_id in cluster.ids if self.anchor_nodes[class_id] in component]
            new_cluster = Cluster({node: None for node in cluster.nodes if node in component}, ids)
            self.cluster_by_node |= dict.fromkeys(component, new_cluster)
            has_new_id = ids[:1] != cluster.ids[:1]
            self.changed_nodes.update(component if has_new_id else islice(new_cluster.rows, 1))
        self.version += 1

    def _move_anchor(self, cluster: Cluster, components: list[set[int]]) -> None:
        """Anchor the primary id in the largest of `components`, preferring those without an id."""
        primary_id, *other_ids = cluster.ids
        anchor = self.anchor_nodes[primary_id]
        other_anchors = {self.anchor_nodes[class_id] for class_id in other_ids}
        eligible = [
            nodes for nodes in components if anchor in nodes or other_anchors.isdisjoint(nodes)
        ]
        largest = max(eligible or components, key=lambda nodes: (len(nodes), anchor in nodes))
        if anchor not in largest:
            self.anchor_nodes[primary_id] = next(node for node in cluster.nodes if node in largest)
