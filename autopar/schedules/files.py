"""torch's schedule CSVs: one row of cells for each rank, with or without communication."""

import csv
import os
import re
from pathlib import Path

from ..errors import ScheduleError
from .actions import Action, ActionKind, Cell, Overlap, Schedule
from .validation import validate

MAX_FILE_BYTES = 32 * 2**20

# No cell holds a quote, or a separator outside brackets. So whichever separator and quoting a spreadsheet chose, the
# same rule finds the cells, and there is no dialect to guess. It may even have split a pair at its semicolon.
_FIELD = re.compile(r"(?:\([^()]*\)|[^,;\t])++")
_ACTION = re.compile(rf"([0-9]{{1,9}})({'|'.join(ActionKind)})([0-9]{{1,9}})?")
# Torch 2.16 writes where it waits for a transfer. autopar places its own waits.
_WAIT = re.compile(r"[0-9]{1,9}WAIT_(SEND_[FB]|REDUCE_GRAD)[0-9]{0,9}", re.IGNORECASE)
_OVERLAP = re.compile(r"\(([^,;\t]*)[,;\t]([^,;\t]*)\)\s*OVERLAP_F_B")


def read(path: str | os.PathLike[str]) -> Schedule:
    """Read and validate a file in either format. Blank cells, empty rows and a title above the rows are ignored."""
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except ValueError as error:
        raise ScheduleError(f"{os.fspath(path)!r} cannot be the name of a file: {error}") from None
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ScheduleError(f"the file is past the limit of {MAX_FILE_BYTES // 2**20} MiB for a schedule.")
        schedule = Schedule.from_rows(_parse_rows(data.decode("utf-8-sig", errors="replace")), Path(path).name)
        validate(schedule)
    except ScheduleError as error:
        raise ScheduleError(f"{os.fspath(path)}: {error}") from None
    return schedule


def write(schedule: Schedule, path: str | os.PathLike[str]) -> None:
    """Write torch's `compute_comms` format if the schedule is lowered, and `compute_only` otherwise."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(schedule.rows)


def _parse_rows(text: str) -> list[list[Cell]]:
    rows: list[list[Cell]] = []
    for number, line in enumerate(text.splitlines(), 1):
        fields = [field for raw in _FIELD.findall(line.replace('"', "")) if (field := raw.strip())]
        fields = [field for field in fields if not _WAIT.fullmatch(field)]
        cells = [_parse_cell(field.upper()) for field in fields]
        if not fields or (not rows and not any(cells)):
            continue
        if None in cells:
            raise ScheduleError(
                f"line {number}, rank {len(rows)}, cell {fields[cells.index(None)][:60]!r}: this is not an action.\n"
                "A cell is a stage, a kind and a microbatch, such as 2F0, 2B0, 2I0, 2W0, 2SEND_F0 or 2UNSHARD, "
                "or a pair such as (0F7;7B3)OVERLAP_F_B."
            )
        rows.append([cell for cell in cells if cell])
    if not rows:
        raise ScheduleError("found no cell such as 0F0.\nSave the schedule as UTF-8 CSV, with one row for each rank.")
    return rows


def _parse_cell(text: str) -> Cell | None:
    if pair := _OVERLAP.fullmatch(text):
        first, second = (_parse_action(half.strip()) for half in pair.groups())
        return Overlap(first, second) if first and second else None
    return _parse_action(text)


def _parse_action(text: str) -> Action | None:
    if not (match := _ACTION.fullmatch(text)):
        return None
    stage, kind, microbatch = match.groups()
    return Action(int(stage), ActionKind(kind), None if microbatch is None else int(microbatch))
