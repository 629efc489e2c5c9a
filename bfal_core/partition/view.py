"""The state of a partition, and the queries that read it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple

from bfal_core.log import Label
from bfal_core.partition.answer_history import AnswerHistory, sort_pair
from bfal_core.partition.correlation_clustering import Cluster, CorrelationClustering
from bfal_core.partition.names import ClassNames

# Edge weights, relative to one answer's weight of 1.
DECISION_WEIGHT = 1e9  # an admin's edit, which no number of answers outweighs
LABEL_WEIGHT = 0.9  # one later answer about the row outweighs its label
INFERRED_WEIGHT = 0.25  # the model's prediction, which any answer outweighs


class Joined(NamedTuple):
    """Answers joined the class `other_id`, named `other_name`, to the class `class_id`."""

    class_id: int
    other_id: int
    other_name: str


class PartitionView:
    """The base class of `Partition`. No public method changes a class.

    `weights` maps each annotator to their answers' weight.
    """

    def __init__(self, weights: Mapping[str | None, float]) -> None:
        self.clustering = CorrelationClustering(self._may_join, self._get_id_rank)
        self.annotator_weights = weights
        self.history = AnswerHistory()
        self.answers = self.history.answers
        self.labels: dict[int, Label] = {}  # the latest label of each row
        self.superseded_labels: dict[int, Label] = {}  # that name a class from before its division
        self.part_ids: dict[int, tuple[int, ...]] = {}  # released row -> the parts of its class
        self.divisions: dict[int, tuple[int, int]] = {}  # part's id -> `Answer.division`
        self.pins: dict[int, Hashable] = {}  # row -> key of the decision that fixed its class
        self.junk: set[int] = set()
        self.placeholders: set[int] = set()  # members by prediction, excluded from training
        self.disputes: Counter[Hashable] = Counter()  # decision key -> contradicting entries
        self.ranked_joins: set[frozenset[int]] = set()  # joined ids whose order is in the log
        self.last_id = 0
        self._names = ClassNames()
        self._merged_into: dict[int, int] = {}
        self._origins: dict[int, int] = {}
        self._cannot_link: defaultdict[int, set[int]] = defaultdict(set)
        self._pinned_ids: set[int] = set()
        self._inferred_edges: set[tuple[int, int]] = set()

    def get_class_ids(self) -> list[int]:
        """Return the sorted ids of the classes that have at least one row."""
        anchors = self.clustering.anchor_nodes.values()
        clusters = {self.clustering.cluster_by_node[anchor] for anchor in anchors}
        non_empty = (cluster for cluster in clusters if next(cluster.rows, None) is not None)
        return sorted(cluster.ids[0] for cluster in non_empty)

    def get_current_id(self, class_id: int) -> int | None:
        """Return the id of a class after merges and joins, or None if it no longer exists."""
        while class_id in self._merged_into:
            class_id = self._merged_into[class_id]
        if class_id not in self.clustering.anchor_nodes:
            return None
        return self._get_cluster(class_id).ids[0]

    def get_joined_ids(self, class_id: int) -> list[int]:
        """Return the class's primary id, then the ids of the classes joined to it."""
        return self._get_cluster(class_id).ids

    def get_origin_id(self, row: int, class_id: int) -> int:
        """Return the id of the class that `row` had before merges into `class_id`."""
        origin_id = self._origins.get(row, class_id)
        return origin_id if self._resolve_id(origin_id) == class_id else class_id

    def get_class_id(self, node: int) -> int | None:
        cluster = self.clustering.cluster_by_node.get(node)
        return cluster.ids[0] if cluster and cluster.ids else None

    def get_part_ids(self, row: int) -> list[int]:
        """Return the parts that have not refused `row`, if it is released and has no class yet."""
        if row not in self.part_ids or self.get_class_id(row):
            return []
        net_votes = self.sum_votes_by_class([row])
        current_ids = set(filter(None, map(self.get_current_id, self.part_ids[row])))
        return sorted(i for i in current_ids if net_votes.get(i, 0) >= 0)

    def find_released_neighbours(self, rows: Iterable[int]) -> set[int]:
        """Return the released rows that have a vote with any of `rows`."""
        votes = self.clustering.votes if self.part_ids else {}
        return {other for row in rows for other in votes.get(row, ()) if other in self.part_ids}

    def get_members(self, class_id: int) -> list[int]:
        """Return the rows that entries assigned to the class, as `iter_members` orders them."""
        return list(self.iter_members(class_id))

    def iter_members(self, class_id: int) -> Iterator[int]:
        """Yield the class's anchor row, and then its other members from oldest to newest."""
        cluster = self._get_cluster(class_id)
        anchor = self.clustering.anchor_nodes[cluster.ids[0]]
        if anchor >= 0:
            yield anchor
        yield from (row for row in cluster.rows if row != anchor)

    def count_members(self, class_id: int) -> int:
        """Return the number of the class's rows, plus one if a label or a decision anchors it."""
        return len(self._get_cluster(class_id).nodes)

    def get_representative_row(self, class_id: int) -> int:
        return next(self.iter_members(class_id))

    def get_name(self, class_id: int) -> str | None:
        return self._names.name_by_id.get(class_id)

    def get_parent(self, class_id: int) -> str | None:
        """Return the `SetParent` name of the class or of one joined to it, or None."""
        parents = self._names.parent_by_id
        return next((parents[i] for i in self.get_joined_ids(class_id) if i in parents), None)

    def find_class_by_name(self, name: str, source: str | None = None) -> int | None:
        """Return the class that has `name`, or else the one that it meant in `source`'s labels."""
        ids = sorted(i for i in self._names.get_ids(name) if self.get_current_id(i) == i)
        if ids:
            return next((i for i in ids if self._names.name_by_id[i] == name), ids[0])
        imported_id = self._names.get_imported_id(name, source)
        return imported_id and self.get_current_id(imported_id)

    def find_renamed_classes(self, name: str) -> set[int | None]:
        """Return the current ids of the classes that were renamed from `name`."""
        return set(map(self.get_current_id, self._names.get_former_ids(name)))

    def get_class_to_name(self, row: int) -> int | None:
        """Return the class of `row`, if it is unnamed or named only by that row's label."""
        class_id = self.get_class_id(row)
        label = self.labels.get(row)
        if class_id is None or class_id not in self._names.name_by_id:
            return class_id
        is_own_label = label and label.class_id == class_id
        return class_id if is_own_label and self._names.depends_on_one_label(class_id) else None

    def get_joins(self) -> list[Joined]:
        """Return the joins in which a named class lost its primary id."""
        named = (i for i in self._names.name_by_id if i in self.clustering.anchor_nodes)
        pairs = ((self._get_cluster(i).ids[0], i) for i in named)
        return [
            Joined(primary_id, i, self._names.name_by_id[i])
            for primary_id, i in pairs
            if primary_id != i
        ]

    def find_unranked_joins(self) -> list[tuple[int, int]]:
        """Return (named id, unnamed id) for joined classes whose order is not in the log yet."""
        names = self._names.name_by_id
        return [
            (class_id, other_id)
            for class_id in names
            if self.get_current_id(class_id) == class_id
            for other_id in self.get_joined_ids(class_id)[1:]
            if other_id not in names and frozenset((class_id, other_id)) not in self.ranked_joins
        ]

    def sum_votes_by_class(self, rows: list[int]) -> dict[int, float]:
        """Sum the votes between `rows` and each class, without labels and inferred edges."""
        row_set = set(rows)
        net_votes: dict[int, float] = {}
        for row in rows:
            for other, weight in self.clustering.votes.get(row, {}).items():
                is_label_edge = other < 0 and row in self.labels
                class_id = self.get_class_id(other)
                if is_label_edge or other in row_set or class_id is None:
                    continue
                is_inferred = sort_pair(row, other) in self._inferred_edges
                inferred_weight = INFERRED_WEIGHT if is_inferred else 0.0
                net_votes[class_id] = net_votes.get(class_id, 0) + weight - inferred_weight
        return net_votes

    def is_confirmed(self, row: int) -> bool:
        """Return whether an answer, a label or a decision links `row` to its class."""
        return next(iter(self._iter_confirming_nodes(row)), None) is not None

    def is_imported(self, row: int) -> bool:
        """Return whether only its label links `row` to its class."""
        if row not in self.labels or row in self.pins:
            return False
        neighbours = list(self._iter_confirming_nodes(row))
        return bool(neighbours) and max(neighbours) < 0

    def is_decided(self, class_id: int) -> bool:
        """Return whether the class has a label, or was the target of a move or a merge."""
        return self._has_decision(self._get_cluster(class_id).ids)

    def is_constrained(self, class_id: int) -> bool:
        """Return whether a name, a decision or a cannot-link constraint can block a join."""
        ids = self._get_cluster(class_id).ids
        is_named_or_split = any(i in self._names.name_by_id or i in self._cannot_link for i in ids)
        return is_named_or_split or self._has_decision(ids)

    def is_provisional(self, class_id: int) -> bool:
        """Return whether only the model proposed the class, and nobody confirmed it."""
        if class_id not in self.clustering.anchor_nodes or self.is_constrained(class_id):
            return False
        if self.get_parent(class_id):
            return False
        cluster = self._get_cluster(class_id)
        return len(cluster.ids) == 1 and not any(map(self.is_confirmed, cluster.rows))

    def can_join(self, first_id: int, second_id: int) -> bool:
        """Return whether the constraints allow answers to join these two classes."""
        return self._may_join(self._get_cluster(first_id).ids, self._get_cluster(second_id).ids)

    def _iter_confirming_nodes(self, row: int) -> Iterable[int]:
        cluster = self.clustering.cluster_by_node.get(row)
        for other, weight in self.clustering.votes.get(row, {}).items():
            is_link = weight > 0 and cluster is not None and other in cluster.nodes
            if is_link and sort_pair(row, other) not in self._inferred_edges:
                yield other

    def _may_join(self, first_ids: list[int], second_ids: list[int]) -> bool:
        if not (first_ids and second_ids):
            return True
        if any(not self._cannot_link.get(i, set()).isdisjoint(second_ids) for i in first_ids):
            return False
        names = {self.get_name(first_ids[0]), self.get_name(second_ids[0])} - {None}
        decided_count = self._has_decision(first_ids) + self._has_decision(second_ids)
        max_decided_count = 0 if len(names) == 2 else 1
        return decided_count <= max_decided_count

    def _has_decision(self, ids: list[int]) -> bool:
        return any(i in self._pinned_ids or self._names.label_counts.get(i) for i in ids)

    def _get_id_rank(self, class_id: int) -> int:
        """Return a sort key that puts named classes first, and then those with a decision."""
        rank = 0 if class_id in self._names.name_by_id else 2
        return rank if self._has_decision([class_id]) else rank + 1

    def _resolve_id(self, class_id: int) -> int:
        """Return the id that `class_id` was merged into, or itself. Also update `last_id`."""
        self.last_id = max(self.last_id, class_id)
        while class_id in self._merged_into:
            class_id = self._merged_into[class_id]
        return class_id

    def _get_cluster(self, class_id: int) -> Cluster:
        return self.clustering.cluster_by_node[self.clustering.anchor_nodes[class_id]]
