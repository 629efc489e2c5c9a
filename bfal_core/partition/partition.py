"""Apply the log's entries in order, to get each class's members and name."""

from collections.abc import Hashable, Iterable

from bfal_core.log import (
    Answer,
    Close,
    Divide,
    Entry,
    Join,
    Junk,
    Label,
    Merge,
    Move,
    Open,
    Rename,
    RestoreJunk,
    SetParent,
)
from bfal_core.partition.answer_history import sort_pair
from bfal_core.partition.correlation_clustering import Cluster
from bfal_core.partition.view import DECISION_WEIGHT, INFERRED_WEIGHT, LABEL_WEIGHT, PartitionView


class Partition(PartitionView):
    """The classes that the applied entries imply. An entry that no longer applies is ignored.

    An admin's *merge* replaces one id by another. A *join* follows from answers, and keeps both
    ids, so that later answers can reverse it.
    """

    def apply_entry(self, key: Hashable, entry: Entry) -> None:
        match entry:
            case Answer(division=(part_id, source_id)) if part_id not in self.divisions:
                self._apply_undivided_answer(entry, part_id, source_id)
            case Answer():
                self._apply_answer(entry)
            case Label(class_id=int(class_id)):
                self._apply_label(entry, self._resolve_id(class_id))
            case Open(class_id, row):
                self._apply_open(self._resolve_id(class_id), row)
            case Close(class_id) if self.is_provisional(self._resolve_id(class_id)):
                for row in self.get_members(class_id)[1:]:
                    self.clustering.detach_row(row)
                self.clustering.remove_id(class_id)
            case Join(first_id, second_id):
                self._apply_join(first_id, second_id)
            case Rename(class_id, name):
                self._apply_rename(self._resolve_id(class_id), name)
            case SetParent(class_id, name):
                self._names.parent_by_id[self._resolve_id(class_id)] = name
            case Merge():
                self._apply_merge(key, entry)
            case Divide():
                self._apply_division(key, entry)
            case Move():
                self._apply_move(key, entry)
            case Junk(rows):
                self.junk.update(rows)
            case RestoreJunk(rows):
                self.junk.difference_update(rows)
        self.hold_rows(getattr(entry, "held", None) or ())

    def hold_rows(self, held: Iterable[tuple[int, int]]) -> None:
        """Add each (row, class id) in `held` as an unconfirmed member, unless it has a class."""
        for row, class_id in held:
            if self.get_class_id(row) is None and self.get_current_id(class_id) is not None:
                resolved_id = self._resolve_id(class_id)
                self._apply_open(resolved_id, row)
                self._remove_negative_votes(row, self._get_cluster(resolved_id))

    def _apply_answer(self, answer: Answer) -> None:
        query, sample = answer.query, answer.sample
        weight = self.annotator_weights.get(answer.by, 1)
        self.history.add(answer, counts=weight > 0)
        if not weight:
            return
        if answer.same is None:
            self.clustering.changed_nodes.update((query, sample))
            return
        if query in self.pins and (other := self.get_class_id(sample)) is not None:
            if (other == self.get_class_id(query)) != answer.same:
                self.disputes[self.pins[query]] += 1
            return
        if answer.same and (self.placeholders or self._inferred_edges):
            self.placeholders.difference_update((query, sample))
            self._inferred_edges.discard(sort_pair(query, sample))
        self.clustering.add_vote(query, sample, weight if answer.same else -weight)
        # Remove an outvoted label's edge, or many of them could sum to merge the two classes.
        for node in [n for n in self.clustering.votes[query] if n < 0 and query in self.labels]:
            if self.clustering.cluster_by_node[node] is not self.clustering.cluster_by_node[query]:
                self.clustering.remove_edge(query, node)

    def _apply_undivided_answer(self, answer: Answer, part_id: int, source_id: int) -> None:
        """Apply an answer about a part of a withdrawn division. Only a yes holds for the whole."""
        self._resolve_id(part_id)  # so that no later division gets this id
        if answer.same and self.get_current_id(source_id):
            self.hold_rows([(answer.sample, source_id)])
            self._apply_answer(answer)

    def _apply_label(self, label: Label, class_id: int) -> None:
        row = label.row
        clustering = self.clustering
        previous = self.labels.get(row)
        if previous and previous.class_id is not None:
            self._names.remove_label(self._resolve_id(previous.class_id))
        self.labels[row] = label
        self._names.add_label(class_id, label.name, label.by)
        node = self._ensure_class_node(class_id)
        if row in self.pins:
            if clustering.cluster_by_node[row] is not clustering.cluster_by_node[node]:
                self.disputes[self.pins[row]] += 1
            else:
                self.disputes.setdefault(self.pins[row], 0)
            return
        source = clustering.get_cluster(row)
        target = clustering.cluster_by_node[node]
        if source is not target:
            # The label overrides earlier evidence. The row's cluster moves too, unless a negative
            # vote, a constraint or an earlier label forbids that.
            net_votes = (
                clustering.sum_external_votes(source.nodes) if clustering.votes.get(row) else {}
            )
            if (
                previous
                or net_votes.get(target, 0) < 0
                or not self._may_join(source.ids, target.ids)
            ):
                self._detach_row(row)
            clustering.merge_clusters(clustering.cluster_by_node[row], target)
        self.placeholders.discard(row)
        self._inferred_edges.discard((node, row))
        clustering.add_edge(row, node, max(LABEL_WEIGHT - clustering.votes[row].get(node, 0), 0))

    def _apply_join(self, first_id: int, second_id: int) -> None:
        """Make `first_id` the primary id, if both ids are in one cluster that `second_id` leads."""
        if first_id not in self.clustering.anchor_nodes:  # closed, or merged into another class
            return
        if self.get_current_id(first_id) != self.get_current_id(second_id):
            return
        cluster = self._get_cluster(first_id)
        self.ranked_joins.add(frozenset((first_id, second_id)))
        if cluster.ids[0] == second_id:
            self.clustering.set_ids(cluster, [first_id, *(i for i in cluster.ids if i != first_id)])

    def _apply_rename(self, class_id: int, name: str) -> None:
        """Rename a class, and reorder its cluster's ids if the primary one has no name."""
        self._names.rename_class(class_id, name)
        if class_id in self.clustering.anchor_nodes:
            cluster = self._get_cluster(class_id)
            if not self.get_name(cluster.ids[0]):
                self.clustering.set_ids(cluster, sorted(cluster.ids, key=self._get_id_rank))

    def _apply_open(self, class_id: int, row: int) -> None:
        if class_id not in self.clustering.anchor_nodes:
            self.clustering.add_id(class_id, row)
            self.placeholders.discard(row)
            self.clustering.changed_nodes.add(row)
            return
        cluster = self._get_cluster(class_id)
        has_support = any(member not in self.placeholders for member in cluster.rows)
        if row not in cluster.nodes:
            if (
                self.get_class_id(row) is not None
                or len(self.clustering.get_cluster(row).nodes) > 1
            ):
                return
            self._add_inferred_edge(row, self.clustering.anchor_nodes[class_id])
            self.placeholders.add(row)
        if not has_support:
            self.placeholders.discard(row)
            self.clustering.changed_nodes.add(row)

    def _apply_merge(self, key: Hashable, merge: Merge) -> None:
        keep_id = self._resolve_id(merge.class_id)
        drop_id = self._resolve_id(merge.other_id)
        if keep_id == drop_id or drop_id not in self.clustering.anchor_nodes:
            return
        clustering = self.clustering
        node = self._ensure_class_node(keep_id)
        clustering.add_edge(self._ensure_class_node(drop_id), node, DECISION_WEIGHT)
        other = self._get_cluster(drop_id)
        target = self._get_cluster(keep_id)
        rows = list(dict.fromkeys([*target.rows, *other.rows]))
        clustering.merge_clusters(other, target)
        for row in rows:
            # A merge says nothing about single images, so it confirms none.
            if self.is_confirmed(row) and not self.is_imported(row):
                self._pin_row(key, row, keep_id)
            self._remove_negative_votes(row, target)
        self._pinned_ids.add(keep_id)
        clustering.remove_id(drop_id)
        clustering.set_ids(target, [keep_id, *(i for i in target.ids if i != keep_id)])
        self._origins |= {row: self.get_origin_id(row, drop_id) for row in merge.rows}
        self._merged_into[drop_id] = keep_id
        self._names.merge_classes(keep_id, drop_id)
        for other_id in self._cannot_link.pop(drop_id, set()):
            self._cannot_link[other_id].discard(drop_id)
            self._add_cannot_link(keep_id, other_id)

    def _apply_move(self, key: Hashable, move: Move) -> None:
        class_id = self._resolve_id(move.class_id)
        node = self._ensure_class_node(class_id)
        for source in map(self._resolve_id, move.sources):
            self._add_cannot_link(class_id, source)
        clusters = self.clustering.cluster_by_node
        for row in move.rows:
            if clusters.get(row) is not clusters[node]:
                self._detach_row(row)
                self.clustering.merge_clusters(clusters[row], clusters[node])
            self._pin_row(key, row, class_id)

    def _apply_division(self, key: Hashable, division: Divide) -> None:
        """Release the members, move the examples, and pass on the refusals of other classes."""
        divided_ids = sorted(set(filter(None, map(self.get_current_id, division.divided_ids))))
        new_ids = division.new_ids
        # Rows that an earlier division released may be in the new parts too.
        for row, part_ids in self.part_ids.items():
            if any(self.get_current_id(part_id) in divided_ids for part_id in part_ids):
                self.part_ids[row] = (*part_ids, *new_ids)
        only_source_id = division.sources[0] if len(division.sources) == 1 else 0
        self.divisions |= dict.fromkeys(
            (*divided_ids, *new_ids), (division.class_id, only_source_id)
        )
        refusals = {class_id: self._release_members(class_id, new_ids) for class_id in divided_ids}
        for part_id in dict.fromkeys(division.part_ids):
            pairs = zip(division.rows, division.part_ids, strict=True)
            examples = tuple(row for row, class_id in pairs if class_id == part_id)
            self._apply_move(key, Move(examples, part_id, (*division.sources, *new_ids)))
        self.hold_rows(division.held or ())
        for class_id, votes in refusals.items():
            for part_id in filter(None, map(self.get_current_id, (class_id, *new_ids))):
                self._add_refusals(part_id, votes)

    def _release_members(self, class_id: int, new_ids: list[int]) -> dict[int, float]:
        """Empty a class, and void the evidence inside it. Its members keep their other votes.

        Returns those negative votes, by the row outside the class.
        """
        members = self.get_members(class_id)
        member_set = set(members)
        self.history.remove_answers(member_set)
        self.part_ids |= dict.fromkeys(filter(self.is_confirmed, members), (class_id, *new_ids))
        self._pinned_ids.add(class_id)
        if parent := self.get_parent(class_id):
            self._names.parent_by_id |= dict.fromkeys(new_ids, parent)
        clustering = self.clustering
        refusals: dict[int, float] = {}
        for row in reversed(members):  # Newest first, so that few rows have edges to hand on.
            outside_votes = {
                other: weight
                for other, weight in clustering.votes[row].items()
                if weight < 0 <= other and other not in member_set
            }
            self._detach_row(row)
            self.pins.pop(row, None)
            self.placeholders.discard(row)
            if row in self.labels:
                self.superseded_labels[row] = self.labels.pop(row)
            for other, weight in outside_votes.items():
                clustering.add_edge(row, other, weight)
            refusals |= outside_votes
        return refusals

    def _add_refusals(self, class_id: int, refusals: dict[int, float]) -> None:
        """Give a class the negative votes in `refusals`, by row, unless it has them already."""
        cluster = self._get_cluster(class_id)
        if (representative := next(self.iter_members(class_id), None)) is None:
            return
        votes = self.clustering.votes
        for row, weight in refusals.items():
            if row not in cluster.nodes and cluster.nodes.keys().isdisjoint(votes[row]):
                self.clustering.add_edge(representative, row, weight)

    def _pin_row(self, key: Hashable, row: int, class_id: int) -> None:
        node = self.clustering.anchor_nodes[class_id]
        self.clustering.add_edge(row, node, DECISION_WEIGHT)
        self.pins[row] = key
        self._pinned_ids.add(class_id)
        self._inferred_edges.discard((node, row))
        self.placeholders.discard(row)

    def _detach_row(self, row: int) -> None:
        """Remove `row` from its cluster, and mark the edges that replace its inferred ones."""
        votes = self.clustering.votes
        previous_neighbours = {
            node: set(votes[node])
            for node in votes.get(row, ())
            if sort_pair(row, node) in self._inferred_edges
        }
        self.clustering.detach_row(row)
        for node, neighbours in previous_neighbours.items():
            self._inferred_edges.discard(sort_pair(row, node))
            new_neighbours = votes[node].keys() - neighbours
            self._inferred_edges.update(sort_pair(node, other) for other in new_neighbours)

    def _ensure_class_node(self, class_id: int) -> int:
        """Make the node `-class_id` the class's anchor, creating it if needed, and return it."""
        clustering = self.clustering
        anchor = clustering.anchor_nodes.get(class_id)
        if anchor is not None and anchor >= 0 and self._get_cluster(class_id).ids[0] != class_id:
            # The class was separate when this entry was made, due to answers since withdrawn.
            clustering.remove_id(class_id)
            anchor = None
        if anchor is None:
            clustering.add_id(class_id, -class_id)
        elif anchor != -class_id:
            self._add_inferred_edge(-class_id, anchor)
            clustering.anchor_nodes[class_id] = -class_id
        return -class_id

    def _add_inferred_edge(self, node: int, member: int) -> None:
        clustering = self.clustering
        clustering.merge_clusters(clustering.get_cluster(node), clustering.cluster_by_node[member])
        clustering.add_edge(
            node, member, INFERRED_WEIGHT - min(clustering.votes[node].get(member, 0), 0)
        )
        self._inferred_edges.add(sort_pair(node, member))

    def _remove_negative_votes(self, row: int, cluster: Cluster) -> None:
        for other, weight in list(self.clustering.votes[row].items()):
            if weight < 0 and other in cluster.nodes:
                self.clustering.remove_edge(row, other)

    def _add_cannot_link(self, first_id: int, second_id: int) -> None:
        if first_id != second_id:
            self._cannot_link[first_id].add(second_id)
            self._cannot_link[second_id].add(first_id)
