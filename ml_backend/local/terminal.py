"""The output of `bfal up`: a live status line on a terminal, else plain lines without secrets."""

import logging
import threading
import webbrowser
from typing import TYPE_CHECKING, Self

from rich.console import Console
from rich.logging import RichHandler
from rich.progress import Progress, ProgressColumn, SpinnerColumn, Task
from rich.progress_bar import ProgressBar
from rich.text import Text

from ml_backend.local import network
from ml_backend.local.source import ChangeCounts
from ml_backend.local.studio import LocalStudio
from ml_backend.settings import CONNECTION_FILE, Settings
from ml_backend.studio.projects import make_labeling_url

if TYPE_CHECKING:
    from ml_backend.project.status import Status


class _DescriptionColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(task.description)


class _OptionalBarColumn(ProgressColumn):
    def render(self, task: Task) -> ProgressBar | Text:
        fraction = task.fields.get("fraction")
        return Text() if fraction is None else ProgressBar(1, fraction, width=20)


class Terminal:
    def __init__(self) -> None:
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._is_interactive = self._console.file.isatty()
        self._progress = Progress(
            SpinnerColumn(),
            _OptionalBarColumn(),
            _DescriptionColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._is_interactive,
        )
        self._status_line = self._progress.add_task("", total=None)
        self._stage = ""
        self._url_to_open: str | None = None
        self._log_handler = RichHandler(
            logging.WARNING, self._console, show_path=False, show_time=False
        )

    def __enter__(self) -> Self:
        logging.getLogger().addHandler(self._log_handler)
        if self._is_interactive:
            self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_interactive:
            self._progress.stop()
        logging.getLogger().removeHandler(self._log_handler)

    def print_line(self, text: str) -> None:
        self._console.print(text)

    def show_progress(
        self, text: str, fraction: float | None = None, stage: str | None = None
    ) -> None:
        """Replace the status line with `text`, and a progress bar if `fraction` is given.

        Redirected output gets a line whenever `stage` (by default, `text`) changes, and for each
        tenth of `fraction`.
        """
        self._progress.update(self._status_line, description=text, fraction=fraction)
        stage = text if stage is None else f"{stage} {int(10 * (fraction or 0))}"
        if not self._is_interactive and stage != self._stage:
            self.print_line(text)
        self._stage = stage

    def show_install_progress(self, detail: str) -> None:
        self.show_progress(f"Installing Label Studio (first start only): {detail}", stage="install")

    def show_import_progress(self, imported_count: int, total_count: int) -> None:
        text = f"Adding {total_count:,} images to Label Studio"
        self.show_progress(text, imported_count / total_count, stage="importing")

    def print_changes(self, counts: ChangeCounts) -> None:
        if any(counts):
            self.print_line(
                f"Images since the last start: {counts.new:,} new, {counts.moved:,} moved, "
                f"{counts.gone:,} gone."
            )

    def print_links(
        self, server: LocalStudio, settings: Settings, pair_project: int, *, open_browser: bool
    ) -> None:
        """Print the URLs and the login. Redirected output names where the secrets are instead."""
        labeling_url = make_labeling_url(server.url, pair_project)
        review_url = f"{settings.local_url}/projects/{pair_project}/"
        connection_path = settings.data_dir / CONNECTION_FILE
        rows = [("Label", f"{labeling_url}   (keys: Y, N, U)"), ("Email", server.owner.email)]
        if self._is_interactive:
            rows.append(("Password", server.owner.password))
            rows.append(("Review", f"{review_url}#token={settings.api_token}"))
        else:
            rows.append(("Password", f"studio_password in {connection_path}"))
            rows.append(("Review", review_url))
            rows.append(("Token", f"backend_token in {connection_path}"))
        for address in network.list_shared_addresses(server.host):
            shared_url = f"http://{address}:{server.port}"
            if self._is_interactive:
                rows.append(("Invite", shared_url + server.client.get("/api/invite")["invite_url"]))
            else:
                rows.append(("Invite", f"see {shared_url}/organization"))
        rows.append(("Data", str(settings.data_dir)))
        self.print_line("")
        for name, value in rows:
            self._console.print(Text.assemble((f"  {name:<10}", "bold"), value))
        self.print_line("\nCtrl-C stops both servers. The same command resumes.\n")
        self._url_to_open = labeling_url if open_browser else None

    def show_status(self, status: Status) -> None:
        """Show the project's status, and open the labeling page once it has a question."""
        images = status.embedding or f"{status.embedded:,} images"
        if status.unreadable:
            images += f" ({status.unreadable:,} unreadable)"
        notice = ". ".join(status.problems)
        if not notice and status.state not in ("answering", "embedding"):
            notice = f"{status.headline}. {status.next_step}"
        text = f"{images}, {status.answers:,} answers, {status.classes:,} classes. {notice}"
        stage = f"{bool(status.embedding)} {notice}"
        self.show_progress(text.strip(), status.embedding_share, stage)

        if self._url_to_open and status.state not in ("embedding", "waiting"):
            # Some browsers block the call until they are closed.
            threading.Thread(target=webbrowser.open, args=[self._url_to_open], daemon=True).start()
            self._url_to_open = None
