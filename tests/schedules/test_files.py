import itertools
import re

import pytest

from autopar import ScheduleError
from autopar.schedules import MAX_FILE_BYTES, NAMES, generate, lower, read, validate, write

from .support import TORCH_MULTI, runs_under_nccl, texts, torch_schedule

COMPUTE = "0F0,0F1,0B0,0B1\n1F0,1B0,1F1,1I1,1W1\n"
COMMS = (
    "0UNSHARD,0F0,0SEND_F0,0F1,0SEND_F1,0RECV_B0,0B0,0RECV_B1,0B1,0REDUCE_GRAD,0RESHARD\n"
    "1UNSHARD,1RECV_F0,1F0,1RECV_F1,1B0,1SEND_B0,1F1,1B1,1SEND_B1,1REDUCE_GRAD,1RESHARD\n"
)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "schedule.csv"


def load(path, text):
    path.write_bytes(text.encode())
    return read(path)


@pytest.mark.parametrize("name", NAMES)
def test_both_formats_round_trip(path, name):
    for schedule in (generate(name, 3, 7), lower(generate(name, 3, 7))):
        write(schedule, path)
        assert read(path) == schedule


def _without_waits(rows):
    return [[cell for cell in row if "WAIT" not in cell] for row in texts(rows)]


@pytest.mark.parametrize("name", TORCH_MULTI)
def test_torch_and_autopar_read_each_others_files(path, name):
    theirs, ours = torch_schedule(name, 4, 8), generate(name, 4, 8)
    theirs._dump_csv(path, "compute_only")
    assert read(path) == ours
    theirs._dump_csv(path, "compute_comms")
    assert texts(read(path).rows) == _without_waits(theirs.pipeline_order_with_comms)
    assert runs_under_nccl(read(path))
    needs_waits = "WAIT" in path.read_text()

    theirs.pipeline_order = {}
    write(ours, path)
    theirs._load_csv(path, "compute_only")
    assert texts(theirs.pipeline_order) == texts(ours.rows)
    write(lower(ours), path)
    if needs_waits:
        with pytest.raises(ValueError, match=r"pending reduction|no matching wait"):
            theirs._load_csv(path, "compute_comms")
    else:
        theirs._load_csv(path, "compute_comms")
        assert texts(theirs.pipeline_order_with_comms) == texts(lower(ours).rows)


@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: "sep=;\n" + re.sub(r"\(.*?_F_B", r'"\g<0>"', text).replace(",", ";"),
        lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text),
        lambda text: text.replace(",", "\xa0, ,").replace("\n", ",,,\n,,,\n\n"),
        lambda text: text.lower(),
        lambda text: text.replace(";", ","),  # opened with both separators ticked
        lambda text: re.sub(r"[^;\n]+", r'"\g<0>"', text),  # opened where the semicolon separates
        lambda text: '"1F1B, edited (März)",,\n\nstep 0,step 1\n' + text,
    ],
)
def test_a_spreadsheets_file_gives_the_clean_files_schedule(path, save):
    schedule = generate("DualPipeV", 2, 4)
    write(schedule, path)
    assert load(path, save(path.read_text())) == schedule


@pytest.mark.parametrize(
    ("text", "old", "new", "message"),
    [
        (COMPUTE, "1F1", "1F1oops", "line 2, rank 1, cell '1F1oops': this is not an action"),
        (COMPUTE, "0F0", "0X0", "line 1, rank 0, cell '0X0'"),
        (COMPUTE, "0B0", "0B", "rank 0, cell 0B: B needs a microbatch"),
        (COMPUTE, "0F1", "0F1,0F1", "rank 0, cell 0F1: 0F1 is a duplicate"),
        (COMPUTE, "0F1", "0F7", "rank 0, cell 0F7: microbatch 7 is out of range"),
        (COMPUTE, "0F1,", "", "rank 0, cell 0F1: missing"),
        (COMPUTE, ",0B1", "", "rank 0, cell 0F1: its backward is missing"),
        (COMPUTE, "0B1", "0I0,0W0", "rank 0, cell 0I0: 0B0 computes this gradient too"),
        (COMPUTE, ",1W1", "", "rank 1, cell 1I1: 1W1 is missing"),
        (COMPUTE, "1I1,", "", "rank 1, cell 1W1: 1I1 is missing"),
        (COMPUTE, "1I1,1W1", "1W1,1I1", "rank 1, cell 1W1: it must come after 1I1"),
        (COMPUTE, "1F0,1B0", "1B0,1F0", "rank 1, cell 1B0: it must come after 1F0"),
        (COMPUTE, "0B1\n", "0B1,1B0\n", "rank 0, cell 1B0: stage 1 is also on rank 1"),
        (COMPUTE, "1W1\n", "1W1\n1B0", "rank 2, cell 1B0: stage 1 is also on rank 1"),
        (COMPUTE, "1W1", "1W1,9F0", "rank 1, cell 9F0: stages are numbered from 0 without gaps"),
        (COMPUTE, "0F0,0F1", "(0F0;0F1)OVERLAP_F_B", "rank 0, cell (0F0;0F1)OVERLAP_F_B: an overlapped cell holds"),
        ("0F0,1F0,1B0,0B0", "0F0,1F0", "1F0,0F0", "rank 0, cell 1F0: it must come after stage 0's forward"),
        (COMPUTE, COMPUTE, "a,b\n1,2", "found no cell"),
        (COMMS, "1RECV_F1,", "", "rank 1, cell 1F1: its receive 1RECV_F1 is missing"),
        (COMMS, "0SEND_F1,", "", "rank 0, cell 0F1: its send 0SEND_F1 is missing"),
        (COMMS, "1F0", "1F0,1SEND_F0", "rank 1, cell 1SEND_F0: this transfer is unmatched"),
        (COMMS, "0F0,0SEND_F0", "0SEND_F0,0F0", "rank 0, cell 0SEND_F0: it must come after 0F0"),
        (COMMS, "1RECV_F0,1F0", "1F0,1RECV_F0", "rank 1, cell 1F0: it must come after its receive"),
        (COMMS, "1RECV_F1,1B0,1SEND_B0", "1B0,1SEND_B0,1RECV_F1", "rank 0, cell 0SEND_F1: it meets 1SEND_B0"),
        (COMMS, "1RECV_F0,1F0,1RECV_F1", "1RECV_F1,1RECV_F0,1F0", "would swap their data"),
        (COMMS, "1UNSHARD,", "", "rank 1, cell 1F0: stage 1 is not resident"),
        (COMMS, "0B1", "0RESHARD,0B1", "rank 0, cell 0B1: stage 0 is not resident"),
        (COMMS, "0F1", "0UNSHARD,0F1", "rank 0, cell 0UNSHARD: stage 0 is already resident"),
        (COMMS, "0UNSHARD", "0UNSHARD0", "UNSHARD takes no microbatch"),
        (COMMS, ",1RESHARD", "", "rank 1, cell 1RESHARD: missing"),
        (COMMS, "1REDUCE_GRAD,", "", "rank 1, cell 1REDUCE_GRAD: missing"),
        (COMMS, "0B1,0REDUCE_GRAD", "0REDUCE_GRAD,0B1", "rank 0, cell 0REDUCE_GRAD: too early; 0B1"),
        (COMMS, "0REDUCE_GRAD", "0REDUCE_GRAD,0REDUCE_GRAD", "rank 0, cell 0REDUCE_GRAD: it comes twice"),
    ],
    ids=lambda value: value[:24],
)
def test_a_fault_is_refused_with_its_rank_cell_and_rule(path, text, old, new, message):
    load(path, text)
    with pytest.raises(ScheduleError, match=rf"schedule\.csv: .*{re.escape(message)}"):
        load(path, text.replace(old, new))


def test_a_deadlock_shows_its_cycle(path):
    with pytest.raises(ScheduleError, match="deadlock") as caught:
        load(path, "0F0,0B0,0F1,0B1\n1F0,1F1,1B0,1B1")
    cells = re.findall(r"rank \d, cell (\w+)", str(caught.value))
    assert set(itertools.pairwise(cells)) == {("0B0", "1B0"), ("1B0", "1F1"), ("1F1", "0F1"), ("0F1", "0B0")}


def test_a_schedule_must_suit_the_run(path):
    schedule = load(path, COMPUTE)
    validate(schedule, ranks=2, microbatches=2, training=True)
    with pytest.raises(ScheduleError, match="2 rows, but the pipeline has 4 ranks"):
        validate(schedule, ranks=4)
    with pytest.raises(ScheduleError, match="Set microbatches to 2"):
        validate(schedule, microbatches=3)
    with pytest.raises(ScheduleError, match="cannot train"):
        validate(load(path, "0F0\n1F0"), training=True)


def test_other_encodings_and_oversized_files_are_refused(path):
    path.write_text(COMPUTE, encoding="utf-16")
    with pytest.raises(ScheduleError, match="as UTF-8"):
        read(path)
    with path.open("wb") as file:
        file.truncate(MAX_FILE_BYTES + 1)
    with pytest.raises(ScheduleError, match="limit of 32 MiB"):
        read(path)
