"""A source project in memory, for tests that do not need a real Label Studio."""

from datetime import UTC, datetime

from ml_backend.studio.client import StudioError


class FakeStudio:
    url = "http://studio.test"

    def __init__(self, template='<View><Image name="i" value="$image"/></View>'):
        self.template = template
        self.stored = {}
        self.down = False
        self.requests = 0
        self.listed = 0
        self._clock = 0

    def add(self, *urls):
        """Add tasks, reusing the ids of the last deleted ones as Label Studio does on SQLite."""
        ids = [max(self.stored, default=0) + 1 + number for number in range(len(urls))]
        self.stored = self.stored | {
            id: {"id": id, "data": {"image": url}, "created_at": now, "updated_at": now}
            for id, url, now in zip(ids, urls, iter(self._tick_clock, None), strict=False)
        }
        return ids

    def edit_url(self, id, url):
        self.stored[id] = self.stored[id] | {
            "data": {"image": url},
            "updated_at": self._tick_clock(),
        }

    def update_task(self, id, **fields):
        self.stored[id] = self.stored[id] | {"updated_at": self._tick_clock()} | fields

    def delete_tasks(self, *ids):
        self.stored = {id: self.stored[id] for id in sorted(self.stored.keys() - ids)}

    def get_auth_headers(self):
        return {}

    def get_label_config(self, project):
        self._record_request()
        return self.template

    def get_last_change(self, project):
        tasks = self._record_request()
        return len(tasks), max((task["updated_at"] for task in tasks), default="")

    def count_predictions(self, project):
        return sum(len(task.get("predictions", ())) for task in self._record_request())

    def count_tasks(self, project, up_to_id=float("inf"), annotated=False):
        return sum(task["id"] <= up_to_id for task in self._filter_tasks(annotated))

    def iter_tasks(self, project, updated_since=None, after_id=0, ids=None, annotated=False, **_):
        since = updated_since and datetime.fromisoformat(updated_since)
        for task in self._filter_tasks(annotated):
            is_recent = not since or datetime.fromisoformat(task["updated_at"]) >= since
            if is_recent and task["id"] > after_id and (ids is None or task["id"] in ids):
                self.listed += 1
                yield task

    def _filter_tasks(self, annotated):
        return [task for task in self._record_request() if task.get("annotations") or not annotated]

    def _record_request(self):
        if self.down:
            raise StudioError("no reply from Label Studio")
        self.requests += 1
        return list(self.stored.values())

    def _tick_clock(self):
        self._clock += 1
        return datetime.fromtimestamp(self._clock, UTC).isoformat()
