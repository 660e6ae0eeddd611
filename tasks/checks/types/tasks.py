"""Counts open and overdue checkboxes in Markdown files."""

import glob
from itertools import islice
from pathlib import Path

lazy from w3lib.encoding import html_to_unicode

from ....models.checks.readings import Reading, Status
from ....models.common.checkboxes import Checkbox, iter_checkboxes
from ....models.common.paths import is_directory, is_file
from ....models.common.quantities import format_size
from ....models.common.text import format_count
from ....models.common.times import MINUTE, Duration
from ..base import Check, ProbeContext
from ..failures import MAX_LISTED_ITEMS, build_unknown, format_excerpt
from ..filesystem import expand_glob, read_with_timeout

DEFAULT_PATH = Path("tasks.md")
MAX_FILE_BYTES = 10_000_000
MAX_FILES = 50_000


class TasksCheck(Check):
    every: Duration = 10 * MINUTE
    path: Path = DEFAULT_PATH
    """A file, a glob, or a directory of `.md` files."""

    def run_probe(self, probe: ProbeContext) -> Reading:
        try:
            return read_with_timeout(probe, self.timeout, str(self.path), lambda: self._check_files(probe))
        except PermissionError as error:
            message = f"permission denied for {error.filename}; give Pulse's user read access"
            return build_unknown(message, "no permission")

    def _check_files(self, probe: ProbeContext) -> Reading:
        path = probe.home.resolve_path(self.path)
        pattern = Path(glob.escape(str(path)), "**/*.[mM][dD]") if is_directory(path) else self.path
        files = list(islice(filter(is_file, expand_glob(probe, pattern)), MAX_FILES + 1))
        if len(files) > MAX_FILES:
            return build_unknown(f"{path} matches over {MAX_FILES:,} files; narrow `path`", "too many files")
        if not files and self.path != DEFAULT_PATH and not is_directory(path):
            return build_unknown(f"there is no file {path}; create it, or correct `path`", "no file")

        checkboxes: list[Checkbox] = []
        for file in files:
            if file.stat().st_size > MAX_FILE_BYTES:
                return build_unknown(f"{file} exceeds {format_size(MAX_FILE_BYTES)}; split it", "too large")
            _, text = html_to_unicode("text/markdown; charset=utf-8", file.read_bytes())  # a BOM overrides it
            if "\0" in text:
                return build_unknown(f"{file} is not text; save it as UTF-8", "not text")
            checkboxes += iter_checkboxes(text)
        return _evaluate_tasks(probe, checkboxes, "" if files else f"no tasks: no Markdown at {path} yet")


def _evaluate_tasks(probe: ProbeContext, checkboxes: list[Checkbox], note: str) -> Reading:
    today = probe.now.astimezone(probe.zone).date()
    open_boxes = [box for box in checkboxes if box.is_open]
    overdue = sorted((box for box in checkboxes if box.is_overdue(today)), key=lambda box: box.due or today)
    overdue_texts = [format_excerpt(box.text) for box in overdue[:MAX_LISTED_ITEMS]]
    metrics = {"open": float(len(open_boxes)), "overdue": float(len(overdue))}
    summary = f"{format_count(len(open_boxes), 'open task')}, {len(overdue) or 'none'} overdue"
    unparsed = [box for box in open_boxes if box.parse_warning]
    unparsed_texts = [
        format_excerpt(f"{box.parse_warning}: {box.text}") for box in unparsed[:MAX_LISTED_ITEMS]
    ]
    summary += f", {len(unparsed)} with an ambiguous date" if unparsed else ""
    return Reading(
        status=Status.WARN if overdue or unparsed else Status.OK,
        message=note or "\n- ".join([summary, *overdue_texts, *unparsed_texts]),
        cause="overdue tasks" if overdue else "ambiguous dates" if unparsed else "",
        metrics=metrics,
        data={
            "open": len(open_boxes),
            "overdue": len(overdue),
            "due_today": sum(box.due == today for box in open_boxes),
            "done": len(checkboxes) - len(open_boxes),
            "open_tasks": [format_excerpt(box.text) for box in open_boxes[:MAX_LISTED_ITEMS]],
            "overdue_tasks": overdue_texts,
        },
    )


CHECK = TasksCheck
