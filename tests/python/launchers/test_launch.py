"""How a job starts and ends."""

import sys

import pytest
from jobs import MPIRUN, TORCHRUN, each_launcher, free_port, needs_mpi


def test_torchrun_needs_no_process_group_and_no_mpi(run):
    job = run(
        [*TORCHRUN, "--nproc-per-node=2"],
        """
comm = mpx.init(algorithm="direct")
import torch.distributed as dist
dist.init_process_group("gloo")
array = np.ones(1, np.float32)
mpx.init().allreduce(array)
print(f"sum {array[0]} {'mpx._mpi' in sys.modules};", flush=True)
dist.destroy_process_group()
time.sleep(0.3 * comm.rank)
comm.allreduce(np.ones(100_000, np.float32), async_op=True)  # The exit waits for it.
""",
    )
    assert job.returncode == 0, job.stderr
    assert job.stdout.count("sum 2.0 False;") == 2


@needs_mpi
@pytest.mark.parametrize("fall", ["raise ValueError", "sys.exit"])
def test_a_failure_on_one_rank_ends_an_mpi_job(run, fall):
    code = f"comm = mpx.init()\nif comm.rank: {fall}('one rank fell')\ncomm.barrier()"
    job = run(MPIRUN, code, MPX_TIMEOUT="1000")
    assert job.returncode != 0
    assert "one rank fell" in job.stderr


@needs_mpi
def test_mpirun_without_the_mpi_module_says_so(run):
    job = run(MPIRUN, "sys.modules['mpx._mpi'] = None\nmpx.init()")
    assert "was built without MPI" in job.stderr


def test_a_spawned_process_needs_a_process_group(run):
    code = """
import multiprocessing
process = multiprocessing.get_context("fork").Process(target=mpx.init)
process.start()
process.join()
"""
    assert "init_process_group" in run([sys.executable], code).stderr


def test_a_forked_child_exits_although_a_worker_has_run(run):
    code = """
comm = mpx.init()
comm.allreduce(np.ones(4, np.float32), async_op=True)
if child := os.fork():
    print(os.waitpid(child, 0)[1])
del comm
"""
    assert run([sys.executable], code).stdout == "0\n"


@pytest.mark.parametrize("async_op", [False, True])
def test_a_forked_child_cannot_use_the_communicator(run, async_op):
    code = f"""
comm = mpx.init()
if child := os.fork():
    os.waitpid(child, 0)
else:
    comm.allreduce(np.ones(4, np.float32), async_op={async_op})
"""
    assert "a forked child cannot use" in run([sys.executable], code).stderr


def test_a_forked_child_cannot_wait_for_its_parents_call(run):
    code = """
comm = mpx.init()
if comm.rank == 0:
    result = comm.allreduce(np.ones(4, np.float32), async_op=True)
    if child := os.fork():
        os.waitpid(child, 0)
        open(sys.argv[0] + ".done", "w").close()
    else:
        try:
            print(result.ready(), end=" ")
            result.wait()
        except mpx.Error as error:
            print(error, flush=True)
        os._exit(0)
    result.wait()
else:
    while not os.path.exists(sys.argv[0] + ".done"):
        time.sleep(0.01)
    comm.allreduce(np.ones(4, np.float32))
"""
    assert "True a forked child cannot wait" in run([*TORCHRUN, "--nproc-per-node=2"], code).stdout


@needs_mpi
@pytest.mark.parametrize("fall", ["raise ValueError", "sys.exit"])
def test_a_failure_with_a_call_open_ends_an_mpi_job(run, fall):
    code = f"""
comm = mpx.init()
if comm.rank:
    comm.allreduce(np.ones(4, np.float32), async_op=True)
    {fall}("one rank fell")
time.sleep(1000)
"""
    job = run(MPIRUN, code, MPX_TIMEOUT="1000")
    assert job.returncode != 0
    assert "one rank fell" in job.stderr


@needs_mpi
def test_a_clean_exit_finishes_an_open_call(run):
    code = """
comm, ones = mpx.init(ranks_per_host=1), np.ones(100_000, np.float32)
if comm.rank:
    comm.allreduce(ones, async_op=True)
else:
    time.sleep(1)
    comm.allreduce(ones)
    print(ones.sum())
"""
    job = run(MPIRUN, code)
    assert (job.returncode, job.stdout) == (0, "200000.0\n"), job.stderr


@needs_mpi
@pytest.mark.parametrize("start", ["", "from mpi4py import MPI"])
def test_an_exit_after_a_caught_timeout_ends_an_mpi_job(run, start):
    code = f"""
{start}
comm = mpx.init(timeout=2)
if comm.rank:
    time.sleep(1000)
try:
    comm.barrier()
except mpx.Error as error:
    print(error.code)
"""
    job = run(MPIRUN, code)
    assert job.returncode != 0
    assert job.stdout.startswith("timeout\n")


@needs_mpi
def test_a_job_that_has_got_over_a_timeout_ends_well(run):
    code = """
spare, comm = mpx.init(), mpx.init(timeout=1)
try:
    comm.barrier() if comm.rank == 0 else None
except mpx.Error as error:
    print(error.code)
spare.barrier()
time.sleep(2 * comm.rank)
"""
    job = run(MPIRUN, code)
    assert (job.returncode, job.stdout) == (0, "timeout\n"), job.stderr


@each_launcher
def test_an_exit_while_daemon_threads_are_in_collectives_is_clean(run, launcher):
    code = """
import threading
def wait(comm):
    comm.barrier()
def spin(comm):
    while True:
        comm.allreduce(np.ones(4, np.float32), async_op=True).wait()
        comm.barrier()
jobs = [(wait, mpx.init()), (wait, mpx.init(ranks_per_host=1)), (spin, mpx.init_single())]
for target, comm in jobs if jobs[0][1].rank == 0 else []:
    threading.Thread(target=target, args=[comm], daemon=True).start()
time.sleep(0.3 if jobs[0][1].rank == 0 else 1)
"""
    job = run(launcher, code)
    assert job.returncode == 0, job.stderr
    assert "Traceback" not in job.stderr


@needs_mpi
def test_mpi4py_may_leave_it_to_mpx_to_start_mpi(run):
    code = """
import mpi4py
mpi4py.rc.initialize = False
from mpi4py import MPI
os.write(1, b"%d\\n" % mpx.init(MPI.COMM_WORLD).size)
"""
    job = run(MPIRUN, code)
    assert (job.returncode, job.stdout.split()) == (0, ["2", "2"]), job.stderr


def test_an_exit_after_an_interrupted_init_is_clean(run):
    code = """
import signal, mpx._store
class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(2)  # PyTorch's wait for the store ends while the interpreter is finalizing.
sys.modules["slow"] = Slow()
signal.signal(signal.SIGALRM, signal.default_int_handler)
signal.setitimer(signal.ITIMER_REAL, 0.3)
try:
    mpx.init(timeout=1)
except KeyboardInterrupt:
    print("interrupted")
"""
    place = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    job = run([sys.executable], code, **place)
    assert (job.returncode, job.stdout) == (0, "interrupted\n"), job.stderr


def test_the_backend_finishes_an_open_call_after_an_interactive_sessions_error(run):
    code = """
import torch, torch.distributed as dist, mpx.torch
dist.init_process_group("mpx")
dist.barrier()
ones = torch.ones(4)
if dist.get_rank():
    sys.ps1, sys.last_value = ">>> ", ValueError()
    dist.all_reduce(ones, async_op=True)
else:
    time.sleep(3)
    dist.all_reduce(ones)
    print(ones.tolist())
"""
    assert run([*TORCHRUN, "--nproc-per-node=2"], code).stdout == "[2.0, 2.0, 2.0, 2.0]\n"


MPX_RUN = [sys.executable, "-m", "mpx.run"]


@pytest.mark.parametrize(("code", "status"), [("", 0), ("sys.exit(0)", 0), ("sys.exit(7)", 7)])
def test_mpx_run_says_if_a_script_ends_well_without_a_group(run, code, status):
    job = run(MPX_RUN, code, RANK="0", WORLD_SIZE="2")
    assert job.returncode == status
    assert ("made no process group" in job.stderr) == (status == 0)


def test_mpx_run_is_silent_under_torchrun(run):
    code = "import torch; torch.distributed.init_process_group('gloo')"
    job = run([*TORCHRUN, "--nproc-per-node=2", "-m", "mpx.run"], code)
    assert job.returncode == 0
    assert "mpx.run:" not in job.stderr


def test_mpx_run_warns_before_it_waits_for_ranks_that_no_launcher_started(run):
    code = """
import datetime, torch.distributed as dist
second = datetime.timedelta(seconds=1)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=2, timeout=second)
"""
    assert "no launcher started this process" in run(MPX_RUN, code).stderr
