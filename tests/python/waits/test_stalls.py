"""What a stalled job says, in its log and in its dumps."""

import logging
import multiprocessing
import os
import queue
import subprocess
import sys
import threading
from datetime import timedelta
from logging.handlers import QueueHandler

import pytest
import torch

import mpx
import mpx.torch

FORK = multiprocessing.get_context("fork")


def merge(*words):
    command = [sys.executable, "-c", "import mpx._commands as c; exit(c.history())", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("hosts", [0, 1], ids=["one host", "two hosts"])
def test_a_long_wait_is_logged_and_counted_while_it_lasts(ranks, hosts, async_op):
    logged = FORK.Event()

    def early():
        comm, records, seen = mpx.init(ranks_per_host=hosts, warn_after=0.2), queue.Queue(), []
        logging.getLogger("mpx").addHandler(QueueHandler(records))

        def watch():
            while (record := records.get(timeout=30)).mpx_call == "set-up":
                pass
            seen.extend([record.levelname, record.mpx_call, record.mpx_late, record.getMessage()])
            seen.append(comm.counters().seconds_waiting >= 0.2)
            logged.set()

        threading.Thread(target=watch).start()
        comm.allreduce(torch.ones(4), async_op=async_op).wait()
        return seen

    def late():
        comm = mpx.init(ranks_per_host=hosts)
        logged.wait(40)
        comm.allreduce(torch.ones(4))

    (*fields, message, counted), _ = ranks(early, late)
    assert fields == ["WARNING", "allreduce #1", [1]] and counted
    assert "rank 0 on " in message and " s for rank 1 on " in message


def test_the_dumps_show_a_rank_that_waits_on_another_communicator(ranks, tmp_path):
    def rank(strays):
        def body():
            first, second = (mpx.init(timeout=2, history_dir=tmp_path / "dumps") for _ in "12")
            first.allreduce(torch.ones(8))
            with pytest.raises(mpx.Error, match="timed out"):
                second.barrier() if strays else first.allreduce(torch.ones(8))
            return True

        return body

    assert ranks(rank(False), rank(False), rank(True)) == [True] * 3
    merged = merge(tmp_path / "dumps")
    assert merged.returncode == 1
    assert "fell behind at call #2, allreduce of 8 fp32." in merged.stdout
    assert "rank 2 was waiting on communicator " in merged.stdout
    assert " instead, in call #1, barrier." in merged.stdout


def test_the_dumps_name_a_rank_that_is_stuck_outside_mpx(ranks, tmp_path):
    failed = FORK.Barrier(3)

    def rank(stuck):
        def body():
            os.environ["MPX_HISTORY_DIR"] = str(tmp_path / "dumps")
            comm = mpx.init(timeout=2, ranks_per_host=2)
            if not stuck:
                with pytest.raises(mpx.Error):
                    comm.barrier()
            failed.wait(30)
            return True

        return body

    assert ranks(rank(False), rank(True), rank(False)) == [True] * 3
    merged = merge(tmp_path / "dumps")
    assert "#0 fell behind at call #1, barrier.\n    rank 1 left no dump" in merged.stdout
    assert "ranks 0, 2 waited" in merged.stdout


def test_the_flight_recorder_has_dumped_when_the_backends_timeout_is_raised(ranks, tmp_path):
    failed = FORK.Event()

    def rank():
        os.environ["TORCH_FR_DUMP_TEMP_FILE"] = str(tmp_path / "trace")
        group = torch.distributed.new_group(backend="mpx", timeout=timedelta(seconds=2))
        torch.distributed.barrier(group)
        if group.rank() == 1:
            return failed.wait(40)
        with pytest.raises(mpx.Error, match="timed out"):
            torch.distributed.barrier(group)
        failed.set()
        return (tmp_path / "trace0").exists()

    assert ranks(rank, rank) == [True, True]


def test_the_command_tells_a_healthy_job_from_a_mistake_in_its_use(tmp_path):
    assert "there is no dump" in merge(tmp_path).stderr
    comm = mpx.init_single()
    comm.barrier()
    mpx.dump_history(tmp_path)
    assert merge(*tmp_path.iterdir()).returncode == merge("--help").returncode == 0
    assert merge().returncode == merge("--all", tmp_path).returncode == 2
    assert "cannot read" in merge(tmp_path / "absent").stderr
