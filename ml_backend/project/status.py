"""Decide a project's state and next step, once for the API, the review pages and the terminal."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from ml_backend.formatting import format_count, format_percent
from ml_backend.pool import ImageCounts, Pool
from ml_backend.project.question_scheduler import Halt, QuestionScheduler
from ml_backend.project.snapshot import Snapshot
from ml_backend.settings import Options
from ml_backend.store import Store

StateName = Literal["embedding", "waiting", "answering", "enough", "paused", "finished"]


@dataclass(frozen=True)
class Status:
    """A project's counts and state at one moment. The API returns these fields by name."""

    pair_project: int
    source_project: int
    images: int
    embedded: int  # images that have their final features
    unreadable: int
    answers: int  # yes, no and "not sure", without withdrawn ones
    classes: int
    should_stop: bool  # the target is reached, or no question is worth its cost
    waiting: int  # pages in the queue
    pages: str  # the option: "pairs" or "mixed"
    not_asking: str | None  # why no pages are being added to the queue
    by_webhook: bool  # False if answers arrive only by polling
    problems: tuple[str, ...]  # current failures, which are being retried
    state: StateName
    headline: str
    next_step: str
    embedding: str | None  # progress as text, or None once all features are final
    embedding_share: float | None
    same_class_error_rate: float | None  # 1 if the column says nothing about classes


class Health(NamedTuple):
    """What a project's threads report. A problem is None if that part works."""

    is_offline: bool  # opened by a command, while no server runs
    is_deleted: bool  # Label Studio no longer has the pair project
    uses_webhook: bool
    blocking_problems: Sequence[str | None]  # which prevent reading images or sending pages
    problems: Sequence[str | None]


class ProjectState(NamedTuple):
    name: StateName
    headline: str
    next_step: str


@dataclass(frozen=True)
class StateInputs:
    """Everything that `decide_state` depends on."""

    image_count: int
    embedded_count: int
    unreadable_count: int
    open_page_count: int
    answer_cost: float
    open_audit_count: int = 0
    suspect_count: int = 0
    should_stop: bool = False
    halt: Halt | None = None
    blocking_problem: str | None = None
    is_offline: bool = False
    is_deleted: bool = False
    embedding_progress: str | None = None
    target: float | None = None
    resume_reason: str | None = None
    are_all_classes_named: bool = False
    page_noun: str = "pair"

    @property
    def is_embedding(self) -> bool:
        counts = ImageCounts(self.image_count, self.embedded_count, self.unreadable_count)
        return bool(self.embedding_progress) or not counts.is_fully_read


def build_status(
    pair_project: int,
    store: Store,
    pool: Pool,
    options: Options,
    snapshot: Snapshot,
    questions: QuestionScheduler,
    health: Health,
) -> Status:
    """Collect the current counts of a project's parts, and decide its state."""
    counts = pool.get_counts()
    progress = pool.get_progress()
    classes = snapshot.classes
    inputs = StateInputs(
        image_count=counts.images,
        embedded_count=counts.embedded,
        unreadable_count=counts.unreadable,
        open_page_count=len(store.pairs.list_open_tasks()),
        answer_cost=options.answer_cost,
        open_audit_count=questions.open_audit_count,
        suspect_count=len(snapshot.suspects),
        should_stop=questions.should_stop,
        halt=questions.halt,
        blocking_problem=next(filter(None, health.blocking_problems), None),
        is_offline=health.is_offline,
        is_deleted=health.is_deleted,
        embedding_progress=progress.text if progress else None,
        target=options.target,
        resume_reason=questions.resume_reason,
        are_all_classes_named=bool(classes) and all(class_.name for class_ in classes),
        page_noun="page" if options.pages == "mixed" else "pair",
    )
    state = decide_state(inputs)
    halt = inputs.halt
    # Unless the project is paused, the answers to open pages may lead to more questions.
    if halt and halt.state != "paused" and inputs.open_page_count:
        halt = None
    return Status(
        pair_project=pair_project,
        source_project=store.options.get_source_project(),
        images=counts.images,
        embedded=pool.get_final_count(),
        unreadable=counts.unreadable,
        answers=store.pairs.count_answers(),
        classes=len(classes),
        should_stop=inputs.should_stop,
        waiting=inputs.open_page_count,
        pages=options.pages,
        not_asking=halt.reason if halt else None,
        by_webhook=health.uses_webhook,
        problems=tuple(dict.fromkeys(filter(None, health.problems))),
        state=state.name,
        headline=state.headline,
        next_step=state.next_step,
        embedding=inputs.embedding_progress,
        embedding_share=progress.fraction if progress else None,
        same_class_error_rate=snapshot.same_class_error_rate,
    )


def decide_state(inputs: StateInputs) -> ProjectState:
    """Return the state's name, its headline, and what the admin should do next."""
    if inputs.is_offline:
        advice = "No question is worth its cost" if inputs.should_stop else "Start it to go on"
        return ProjectState("paused", "Stopped", f"bfal is not running. {advice}.")
    if inputs.is_deleted:
        step = "Label Studio no longer has the pair project. Its labels can still be exported."
        return ProjectState("paused", "Paused", step)
    if not inputs.embedded_count and not inputs.is_embedding:
        step = "No image can be read. The review page lists each one with the reason."
        return ProjectState("paused", "Paused", step)
    if inputs.open_page_count:
        return _decide_with_open_pages(inputs)
    return _decide_with_empty_queue(inputs)


def _decide_with_open_pages(inputs: StateInputs) -> ProjectState:
    halt = inputs.halt
    open_pages = format_count(inputs.open_page_count, inputs.page_noun)
    if inputs.open_audit_count:
        step = f"The audit still needs {format_count(inputs.open_audit_count, 'pair')}."
    elif halt and halt.state == "paused":
        step = f"The queue ends after {open_pages}. {halt.reason}"
    elif inputs.is_embedding:
        step = f"{inputs.embedding_progress or 'Images are still being embedded'}."
    elif inputs.should_stop:
        return _advise_stopping(inputs)
    elif halt:
        step = f"Any further question depends on the {open_pages} in the queue."
    elif inputs.resume_reason:
        step = f"bfal had advised stopping, but {inputs.resume_reason}."
    elif inputs.target is not None:
        target = format_percent(inputs.target)
        step = f"The estimate does not show {target} accuracy yet."
    else:
        step = "More answers are expected to correct labels."
    return ProjectState("answering", "Keep answering", step)


def _advise_stopping(inputs: StateInputs) -> ProjectState:
    if inputs.target is not None:
        reason = f"The target of {format_percent(inputs.target)} is reached."
        step = "An audit can verify that."
    else:
        reason = f"No question is expected to correct {_format_answer_cost(inputs.answer_cost)}."
        step = (
            "Wrong labels may remain: an audit measures how many, and the class pages correct "
            "them many at a time."
        )
    return _advise_next_step(inputs, ProjectState("enough", "You can stop", step), reason)


def _decide_with_empty_queue(inputs: StateInputs) -> ProjectState:
    halt = None if inputs.open_audit_count else inputs.halt
    if halt and halt.state == "finished":
        if inputs.are_all_classes_named:
            step = "Every class has a name, so the labels are ready to export."
        else:
            step = "Name and check the classes on the review page, then export."
        return _advise_next_step(inputs, ProjectState("finished", "Finished", step), halt.reason)
    if halt and halt.state == "paused":
        return ProjectState("paused", "Paused", halt.reason)
    if inputs.blocking_problem:
        step = f"bfal is trying again after a failure: {inputs.blocking_problem}"
        return ProjectState("waiting", "Waiting", step)
    if not inputs.image_count:
        step = "bfal has found no image in the source project yet. Questions come once it has some."
        return ProjectState("embedding", "Looking for images", step)
    if halt and inputs.is_embedding:
        counts = f"{inputs.embedded_count:,} of {inputs.image_count:,} images are ready"
        step = f"{inputs.embedding_progress or counts}. Questions come by themselves."
        return ProjectState("embedding", "Embedding images", step)
    step = f"The next {inputs.page_noun}s are being chosen, and come in a moment."
    return ProjectState("waiting", "Waiting", step)


def _advise_next_step(inputs: StateInputs, state: ProjectState, reason: str) -> ProjectState:
    """Prefix the next step of a final `state` with `reason`. Unchecked suspects come first."""
    if not inputs.suspect_count:
        return state._replace(next_step=f"{reason} {state.next_step}")
    suspects = format_count(inputs.suspect_count, "imported label")
    step = f"{reason} {suspects} may be wrong: see Suspects on the review page."
    return ProjectState(state.name, "Labels to check", step)


def _format_answer_cost(answer_cost: float) -> str:
    """Return text such as "1 label in 5 answers" for 0.2, or "2 labels per answer" for 2."""
    if 0 < answer_cost < 1:
        return f"1 label in {round(1 / answer_cost, 1):g} answers"
    return f"{answer_cost:g} {'label' if answer_cost == 1 else 'labels'} per answer"
