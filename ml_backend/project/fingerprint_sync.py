"""Keep the fingerprints of a pool's items in the project's database, and so in its backups.

The log names an item by the digest of a file. Once that file is saved with other metadata, only the
fingerprint connects the name to the picture, so it must outlive the cache.
"""

from itertools import batched

from ml_backend.pool import Pool
from ml_backend.store import MetadataKey, Store

POLL_INTERVAL_SECONDS = 1.0
# Short transactions, since a webhook waits for the one in progress.
BATCH_SIZE = 1000
# For each cache's id, the serial id up to which its fingerprints are in the database.
CURSOR = MetadataKey[dict[str, int]]("fingerprint cursor", {})


def restore_fingerprints(store: Store, pool: Pool) -> None:
    """Give a cache that is new to `store` the stored fingerprints. Call it before `pool.start`."""
    if pool.cache_id not in store.get_metadata(CURSOR):
        for fingerprints in batched(store.iter_fingerprints(), BATCH_SIZE):
            pool.items.add_fingerprints(fingerprints)


def save_fingerprints(store: Store, pool: Pool) -> float:
    """Store a batch of the pool's new fingerprints. Return the seconds until the next call."""
    cursor = store.get_metadata(CURSOR).get(pool.cache_id, 0)
    records = pool.items.get_fingerprints(cursor, BATCH_SIZE)
    if records:
        with store.transaction():
            store.add_fingerprints((r.digest, r.fingerprint) for r in records if r.is_item_name)
            store.set_metadata(CURSOR, {pool.cache_id: records[-1].id})
    return 0 if len(records) == BATCH_SIZE else POLL_INTERVAL_SECONDS
