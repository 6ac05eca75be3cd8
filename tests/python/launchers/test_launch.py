"""How a job starts and ends."""

import os
import subprocess
import sys

import pytest

MPIEXEC = os.environ["MPX_TEST_MPIEXEC"]
needs_mpi = pytest.mark.skipif(not os.path.exists(MPIEXEC), reason="this build has no MPI")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


@pytest.fixture
def run(tmp_path):
    def start(launcher, code, **variables):
        script = tmp_path / "job.py"
        script.write_text("import sys, time, numpy as np, mpx\n" + code)
        return subprocess.run(
            [*launcher, script],
            capture_output=True,
            text=True,
            timeout=100,
            env=os.environ | variables,
        )

    return start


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
    job = run([MPIEXEC, "-n", "2", sys.executable], code, MPX_TIMEOUT="1000")
    assert job.returncode != 0
    assert "one rank fell" in job.stderr


@needs_mpi
def test_mpirun_without_the_mpi_module_says_so(run):
    job = run([MPIEXEC, "-n", "2", sys.executable], "sys.modules['mpx._mpi'] = None\nmpx.init()")
    assert "was built without MPI" in job.stderr


@pytest.mark.parametrize(
    "name", ["WORLD_SIZE", "SLURM_STEP_NUM_TASKS", pytest.param("PMI_SIZE", marks=needs_mpi)]
)
def test_a_job_is_never_several_worlds_of_one(run, name):
    job = run([sys.executable], "print(mpx.init_single().size)\nmpx.init()", **{name: "4"})
    assert job.stdout == "1\n"
    assert f"{name} is 4, but this process found no other rank" in job.stderr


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
import os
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
import os
comm = mpx.init()
if child := os.fork():
    os.waitpid(child, 0)
else:
    comm.allreduce(np.ones(4, np.float32), async_op={async_op})
"""
    assert "a forked child cannot use" in run([sys.executable], code).stderr


def test_a_forked_child_cannot_wait_for_its_parents_call(run):
    code = """
import os
comm = mpx.init()
if comm.rank == 0:
    result = comm.allreduce(np.ones(4, np.float32), async_op=True)
    if child := os.fork():
        os.waitpid(child, 0)
        open(sys.argv[0] + ".done", "w").close()
    else:
        try:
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
    assert "a forked child cannot wait" in run([*TORCHRUN, "--nproc-per-node=2"], code).stdout
