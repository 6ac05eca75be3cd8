"""Every way to start a job gives the right world, or an error on all of its ranks."""

import re
import shutil
import subprocess

import pytest
from jobs import (
    AGENT,
    MPIEXEC,
    MPIRUN,
    PYTHON,
    each_launcher,
    free_port,
    needs_mpi,
    run_together,
)

REPORT = """
def report(who):
    try:
        comm, total = mpx.init(), np.ones(1, np.float32)
        comm.allreduce(total)
        said = f"{comm.rank} of {total[0]:g} by {comm.algorithm}"
    except mpx.Error as error:
        comm, said = None, str(error)
    os.write(1, f"{who}: {said}\\n".encode())
    return comm
"""
TWO = ["0 of 2 by shm", "1 of 2 by shm"]
ONE = ["0 of 1 by shm"]
HYDRA = shutil.which("mpiexec.hydra")


def alone(name):
    return f"mpx.init: {name} is 2, but this process found no other rank"


def pod(rank=0, size=1, port="1"):
    place = {"RANK": str(rank), "WORLD_SIZE": str(size)}
    return place | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}


def slurm(task):
    return {"SLURM_STEP_NUM_TASKS": "2", "SLURM_NTASKS": "2", "SLURM_PROCID": str(task)}


def agents(port, *flags):
    common = [*AGENT, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", *flags]
    return [([*common, f"--node-rank={node}"], {}) for node in range(2)]


def in_user_namespaces(port):
    unshare = ["unshare", "--user", "--map-root-user"]
    if subprocess.run([*unshare, "true"]).returncode != 0:
        pytest.skip("there are no user namespaces here")
    return [([*unshare, *PYTHON], pod(rank, 2, port)) for rank in range(2)]


def under_hydra(_):
    version = subprocess.check_output([MPIEXEC, "--version"], text=True)
    if HYDRA is None or "HYDRA" in version:
        pytest.skip("it needs MPICH's launcher, and a build with another MPI")
    return [([HYDRA, "-launcher", "fork", "-n", "2", *PYTHON], {})]


def row(name, commands, expected, mpi=False):
    return pytest.param(commands, expected, id=name, marks=[needs_mpi] if mpi else [])


BAD_TIMEOUT = "set-up: rank 1: MPX_TIMEOUT: 'soon' is not a time"
WORLDS = [
    row("no launcher", lambda _: [(PYTHON, {})], ONE),
    row("two torchrun agents", agents, TWO),
    row("mpirun", lambda _: [(MPIRUN, {})], TWO, mpi=True),
    row("mpirun in a pod", lambda _: [(MPIRUN, pod())], TWO, mpi=True),
    row(
        "mpirun -n 1 in a step of Slurm's",
        lambda _: [([MPIEXEC, "-n", "1", *PYTHON], {"SLURM_STEP_NUM_TASKS": "2"})],
        ONE,
        mpi=True,
    ),
    row("another MPI's launcher", under_hydra, [alone("PMI_SIZE")] * 2, mpi=True),
    row(
        "srun without PMI",
        lambda _: [(PYTHON, slurm(task)) for task in range(2)],
        [alone("SLURM_STEP_NUM_TASKS")] * 2,
    ),
    row(
        "srun in a pod",
        lambda _: [(PYTHON, slurm(task) | pod()) for task in range(2)],
        [alone("SLURM_STEP_NUM_TASKS")] * 2,
    ),
    row(
        "a later task of Slurm's",
        lambda _: [(PYTHON, {"SLURM_PROCID": "2"})],
        [alone("SLURM_PROCID")],
    ),
    row("a batch script of Slurm's", lambda _: [(PYTHON, {"SLURM_NTASKS": "2"})], ONE),
    row("a pod of one", lambda port: [(PYTHON, pod(port=port))], ONE),
    row("a pod with no master", lambda _: [(PYTHON, {"WORLD_SIZE": "2"})], [alone("WORLD_SIZE")]),
    row("a user namespace for each rank", in_user_namespaces, TWO),
    row(
        "a bad variable on one rank",
        lambda port: [
            (PYTHON, pod(0, 2, port)),
            (PYTHON, pod(1, 2, port) | {"MPX_TIMEOUT": "soon"}),
        ],
        [BAD_TIMEOUT] * 2,
    ),
]


def said(jobs, who):
    return sorted(re.findall(f"^{who}: (.*)", "".join(job.stdout for job in jobs), re.M))


@pytest.mark.parametrize(("commands", "expected"), WORLDS)
def test_the_world_is_right_or_an_error(script, commands, expected):
    jobs = run_together(script(REPORT + "report('rank')"), commands(free_port()))
    lines = said(jobs, "rank")
    assert len(lines) == len(expected), jobs
    assert all(map(str.startswith, lines, expected)), lines


def test_two_agents_restart_although_only_one_counts_it(script, tmp_path):
    code = f"""
comm = report("rank")
if not os.path.exists({str(tmp_path / "fell")!r}):
    comm.barrier()
    if comm.rank == 0:
        time.sleep(1000)
    open({str(tmp_path / "fell")!r}, "w").close()
    os._exit(1)
"""
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    agent = [*AGENT, *meeting, "--max-restarts=1"]
    jobs = run_together(script(REPORT + code), [(agent, {"MPX_TIMEOUT": "60"})] * 2)
    assert [job.returncode for job in jobs] == [0, 0], jobs
    assert said(jobs, "rank") == sorted(TWO * 2)


@each_launcher
def test_a_child_of_a_rank_gets_an_error_and_the_job_goes_on(run, launcher):
    code = """
import subprocess
if sys.argv[1:]:
    report("child")
    sys.exit()
if "1" in map(os.environ.get, ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"]):
    subprocess.run([sys.executable, sys.argv[0], "child"], check=True)
if report("rank").rank == 1:
    subprocess.run([sys.executable, sys.argv[0], "child"], check=True)
    if os.fork() == 0:
        report("child")
        os._exit(0)
    os.wait()
report("rank")
"""
    job = run(launcher, REPORT + code)
    assert job.returncode == 0, job.stderr
    assert said([job], "rank") == sorted(TWO * 2)
    assert [("is a child of a rank" in line) for line in said([job], "child")] == [True] * 3
