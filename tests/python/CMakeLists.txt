# Each test is one run of pytest, since every process takes seconds to import PyTorch.
set(python_environment ${environment} PYTHONPATH=${PROJECT_BINARY_DIR}/python
  PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
  MPX_TIMEOUT=120 MPX_TEST_BIN=${PROJECT_BINARY_DIR}/bin MPX_TEST_MPIEXEC=${MPIEXEC_EXECUTABLE})
function(mpx_add_pytest name folder ranks_per_host)
  add_test(NAME Python.${name} COMMAND ${ARGN} -m pytest -q -rs ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  set_tests_properties(Python.${name} PROPERTIES LABELS python TIMEOUT 900
    ENVIRONMENT "${python_environment};MPX_RANKS_PER_HOST=${ranks_per_host}")
  if(folder MATCHES "ranks|manual")
    set_tests_properties(Python.${name} PROPERTIES RUN_SERIAL ON ENVIRONMENT_MODIFICATION PYTEST_ADDOPTS=set:-x)
  endif()
endfunction()

mpx_add_pytest(Alone alone 0 ${Python_EXECUTABLE})
mpx_add_pytest(Launchers launchers 0 ${Python_EXECUTABLE})
set(torchrun ${Python_EXECUTABLE} -m torch.distributed.run --standalone --local-addr 127.0.0.1)
mpx_add_pytest(TorchrunOn2Ranks ranks 0 ${torchrun} --nproc-per-node 2)
mpx_add_pytest(TorchrunOn3RanksOf2Hosts ranks 2 ${torchrun} --nproc-per-node 3)
if(TARGET mpx-bench)
  mpx_add_pytest(TheManualsCommands manual 0 ${Python_EXECUTABLE})
endif()
if(MPX_HAS_MPI)
  mpx_add_pytest(MpirunOn2RanksOf2Hosts ranks 1 ${MPIEXEC_EXECUTABLE} -n 2 ${Python_EXECUTABLE})
  mpx_add_pytest(MpirunOn3Ranks ranks 0 ${MPIEXEC_EXECUTABLE} -n 3 ${Python_EXECUTABLE})
endif()
