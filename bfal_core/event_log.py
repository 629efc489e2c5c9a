"""The ordered log of entries, and the partition that it implies."""

from collections.abc import Callable, Hashable, Mapping

from bfal_core.log import Basis, Divide, Entry, ModelEntry, SetAside, Weights
from bfal_core.partition.answer_history import get_annotator_weights
from bfal_core.partition.partition import Partition

Listener = Callable[[Hashable, Entry | None], None]
MODEL_KEY_PREFIX = "model:"


class EventLog:
    """Applies each entry as it is appended. After a removal, the partition is rebuilt lazily.

    `stored` is the log that the caller is about to replay. It supplies the annotator weights and
    the keys in use, and is not appended here.
    """

    def __init__(self, stored: Mapping[Hashable, Entry]) -> None:
        self.entries: dict[Hashable, Entry] = {}
        self._partition = Partition(get_annotator_weights(stored.values()))
        self._is_stale = False
        self._pending_keys = set(stored)
        self._latest: dict[type, Entry] = {}
        # The keys that changed since the last notification, and whether the listener has each.
        self._unreported: dict[Hashable, bool] = {}
        self._last_key = max(map(_parse_model_key, stored), default=0)

    @property
    def partition(self) -> Partition:
        self._rebuild_if_stale()
        return self._partition

    def get_latest[T](self, kind: type[T]) -> T | None:
        """Return the last entry whose type is exactly `kind`, or None."""
        self._rebuild_if_stale()
        entry = self._latest.get(kind)
        return entry if isinstance(entry, kind) else None

    def append(self, key: Hashable, entry: Entry) -> None:
        self.entries[key] = entry
        self._unreported[key] = self._unreported.pop(key, False)
        # These change how earlier answers count, which a strategy sees by the new partition.
        if type(entry) in (Weights, SetAside, Divide) and key not in self._pending_keys:
            self._is_stale = True
        self._pending_keys.discard(key)
        if not self._is_stale:
            self._apply_entry(key, entry)

    def replace_entry(self, key: Hashable, entry: Entry) -> None:
        """Replace the entry at `key` without applying it. The caller has applied its effect."""
        self.entries[key] = entry

    def append_model_entry(self, entry: ModelEntry) -> None:
        """Append an entry that the model made, under a generated key."""
        self._last_key += 1
        self.append(f"{MODEL_KEY_PREFIX}{self._last_key}", entry)

    def remove_entry(self, key: Hashable) -> bool:
        """Remove the entry at `key`, and return whether only model entries followed it.

        In that case those model entries are removed too.
        """
        for count, (other, entry) in enumerate(reversed(self.entries.items()), 1):
            if other == key:
                self.truncate_entries(len(self.entries) - count)
                return True
            if not isinstance(entry, ModelEntry) or isinstance(entry, Basis):
                break
        self._delete_entry(key)
        return False

    def truncate_entries(self, length: int) -> None:
        while len(self.entries) > length:
            self._delete_entry(next(reversed(self.entries)))

    def notify_listener(self, listener: Listener | None) -> None:
        """Call `listener(key, entry)` for each change since the last call. None is a removal."""
        changes = self._unreported
        self._unreported = {}
        for key, was_known in changes.items():
            if listener and (was_known or key in self.entries):
                listener(key, self.entries.get(key))

    def _rebuild_if_stale(self) -> None:
        if not self._is_stale:
            return
        self._partition = Partition(get_annotator_weights(self.entries.values()))
        self._is_stale = False
        self._latest = {}
        for key, entry in self.entries.items():
            self._apply_entry(key, entry)

    def _delete_entry(self, key: Hashable) -> None:
        del self.entries[key]
        self._unreported.setdefault(key, True)
        self._is_stale = True

    def _apply_entry(self, key: Hashable, entry: Entry) -> None:
        self._partition.apply_entry(key, entry)
        self._latest[type(entry)] = entry


def _parse_model_key(key: Hashable) -> int:
    """Return the number in a key such as "model:7", or 0 for any other key."""
    if not isinstance(key, str) or not key.startswith(MODEL_KEY_PREFIX):
        return 0
    number = key.removeprefix(MODEL_KEY_PREFIX)
    return int(number) if number.isdecimal() else 0
