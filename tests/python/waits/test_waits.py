"""What ends a wait early: a signal's handler, and a rank that fails or is killed."""

import multiprocessing
import os
import resource
import signal
import statistics
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import mpx
import mpx.torch

FORK = multiprocessing.get_context("fork")


class Stop(RuntimeError):
    """PyTorch's errors are RuntimeErrors too, and this one must not be taken for them."""


def prepare_init(hosts):
    return lambda: mpx.init(ranks_per_host=hosts)


def prepare_allreduce(hosts):
    comm = mpx.init(ranks_per_host=hosts)
    return lambda: comm.allreduce(torch.ones(100_000))


def prepare_result(hosts):
    comm = mpx.init(ranks_per_host=hosts)
    return lambda: comm.allreduce(torch.ones(4), async_op=True).wait()


def prepare_call_behind_another(hosts):
    comm = mpx.init(ranks_per_host=hosts)
    return lambda: (comm.allreduce(torch.ones(4), async_op=True), comm.barrier())


def prepare_step(hosts):
    weight = torch.nn.Parameter(torch.ones(4))
    optimizer = mpx.torch.ShardedAdamW([weight], mpx.init(ranks_per_host=hosts), overlap=True)
    return lambda: (weight.sum().backward(), optimizer.step())


def prepare_ddp(hosts):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    state = mpx.torch.HookState(mpx.init(ranks_per_host=hosts))
    model.register_comm_hook(state, mpx.torch.allreduce_hook)
    return lambda: model(torch.ones(4)).sum().backward()


WAITS = pytest.mark.parametrize(
    "prepare",
    [
        prepare_init,
        prepare_allreduce,
        prepare_result,
        prepare_call_behind_another,
        prepare_step,
        prepare_ddp,
    ],
)
LAYOUTS = pytest.mark.parametrize("hosts", [0, 1], ids=["one host", "two hosts"])


@WAITS
@LAYOUTS
def test_a_handler_runs_during_a_wait_which_then_goes_on(ranks, prepare, hosts):
    handled = FORK.Event()

    def early():
        call, delays, due = prepare(hosts), [], []

        def send_one():
            due.append(time.monotonic() + 0.02)
            signal.setitimer(signal.ITIMER_REAL, 0.02)

        def handler(*_):
            delays.append(time.monotonic() - due[-1])
            handled.set() if len(delays) == 5 else send_one()

        signal.signal(signal.SIGALRM, handler)
        send_one()
        call()
        return statistics.median(delays)

    def late():
        call = prepare(hosts)
        in_time = handled.wait(10)
        call()
        return in_time

    delay, in_time = ranks(early, late)
    assert in_time is True
    assert delay < 0.2


@WAITS
@LAYOUTS
def test_a_handler_that_raises_ends_the_wait_with_its_own_exception(ranks, prepare, hosts):
    def handler(*_):
        raise Stop

    def early():
        call = prepare(hosts)
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        call()

    def absent():
        kept.append(prepare(hosts))

    kept = []
    assert type(ranks(early, absent)[0]) is Stop


def test_a_handler_that_raises_while_arguments_are_read_keeps_its_own_exception():
    class Interrupted:
        @property
        def dtype(self):
            signal.raise_signal(signal.SIGALRM)

        def __dlpack__(self):
            pass

    def handler(*_):
        raise Stop

    before = signal.signal(signal.SIGALRM, handler)
    try:
        with pytest.raises(Stop):
            mpx.init_single().allreduce(Interrupted())
    finally:
        signal.signal(signal.SIGALRM, before)


@pytest.mark.parametrize("call", ["save", "load", "consolidate"])
def test_a_lack_of_memory_on_one_rank_is_an_error_on_all(ranks, tmp_path, call):
    def train():
        large = torch.zeros(20 << 20)
        weight = torch.nn.Parameter(large if call == "consolidate" else torch.ones(4))
        optimizer = mpx.torch.ShardedAdamW([weight], mpx.init())
        weight.sum().backward()
        optimizer.step()
        if call == "load":
            optimizer.save_checkpoint(tmp_path / "saved", extra=large)
        if optimizer.comm.rank == 1:
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (mapped + (30 << 20), resource.RLIM_INFINITY))
        with pytest.raises(mpx.Error) as caught:
            if call == "save":
                optimizer.save_checkpoint(tmp_path / "saved", extra=large)
            elif call == "load":
                optimizer.load_checkpoint(tmp_path / "saved")
            else:
                optimizer.consolidate_state_dict()
        optimizer.comm.barrier()
        return caught.value.code

    assert ranks(train, train) == ["system"] * 2


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "direct"}, {"ranks_per_host": 2}], ids=["shm", "direct", "hosts"]
)
def test_a_killed_rank_of_this_host_is_named_within_a_second(ranks, options):
    killed_at = FORK.Value("d", lock=False)

    def survivor():
        comm = mpx.init(**options)
        try:
            while True:
                comm.allreduce(torch.ones(100_000))
        except mpx.Error as error:
            return str(error), time.monotonic() - killed_at.value

    def victim():
        comm = mpx.init(**options)
        comm.allreduce(torch.ones(100_000))
        # Such as a data loader's worker. It outlives the rank, with all of its sockets.
        if os.fork() == 0:
            time.sleep(3)
            os._exit(0)
        killed_at.value = time.monotonic()
        os.kill(os.getpid(), signal.SIGKILL)

    (message, seconds), _, other = ranks(survivor, victim, survivor)
    assert "rank 1 on " in message and " is gone" in message
    assert seconds < 1
    assert other is not None


def test_a_killed_rank_of_another_host_is_named_before_the_deadline(ranks):
    def survivor():
        comm = mpx.init(ranks_per_host=1)
        with pytest.raises(mpx.Error) as caught:
            comm.barrier()
        return caught.value.code, str(caught.value)

    def victim():
        kept.append(mpx.init(ranks_per_host=1))
        os.kill(os.getpid(), signal.SIGKILL)

    kept = []
    code, message = ranks(survivor, victim)[0]
    assert code == "transport"
    assert "barrier #1: rank 1 on " in message and " is gone" in message


def test_an_interface_that_one_rank_lacks_is_an_error_on_all(ranks):
    for error in ranks(mpx.init, lambda: mpx.init(interface="absent0")):
        assert "rank 1: TcpEndpoint: no network interface 'absent0'" in str(error)


@pytest.mark.parametrize(("compress", "packs"), [(True, True), ("on", True), (None, False)])
def test_compress_packs_between_hosts(ranks, compress, packs):
    def share_sent():
        comm, ones = mpx.init(ranks_per_host=1, compress=compress), torch.ones(1 << 18)
        comm.allreduce(ones)
        return ones.unique().tolist(), comm.counters().bytes_between_hosts < 1 << 16

    assert ranks(share_sent, share_sent) == [([2], packs)] * 2


def test_the_timeout_is_the_groups_unless_mpx_is_told_another(ranks):
    def timeouts():
        told = mpx.init().timeout
        del os.environ["MPX_TIMEOUT"]
        return told, mpx.init().timeout, mpx.init(timeout=5).timeout

    assert ranks(timeouts, limit=timedelta(hours=2)) == [(120, 7200, 5)]


def test_a_bad_option_on_one_rank_is_an_error_on_all(ranks):
    good, bad = ranks(mpx.init, lambda: mpx.init(algorithm="ring"))
    assert "set-up: rank 1: its arguments are invalid" in str(good)
    assert "unknown algorithm 'ring'" in str(bad)


def test_what_was_gathered_before_a_step_that_failed_cannot_be_saved(ranks):
    def train(fails):
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = mpx.torch.ShardedAdamW([weight], mpx.init())
        weight.sum().backward()
        if fails:
            mpx._core.AdamW.try_step = lambda *_: os._exit(0)
        with pytest.raises(mpx.Error, match="is gone"):
            optimizer.step()
        optimizer.state_dict()

    error, _ = ranks(lambda: train(False), lambda: train(True))
    assert "has only its shard" in str(error)
