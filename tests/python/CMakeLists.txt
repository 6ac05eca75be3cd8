# Each test is one run of pytest, since every process takes seconds to import PyTorch. Without its
# bytecode that takes three times as long, so the cache is on whatever the caller has set.
set(python_environment ${environment} PYTHONPATH=${PROJECT_BINARY_DIR}/python
  PYTHONDONTWRITEBYTECODE= PYTHONPYCACHEPREFIX=${PROJECT_BINARY_DIR}/pycache OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
  MPX_TIMEOUT=120 MPX_TEST_BIN=${PROJECT_BINARY_DIR}/bin MPX_TEST_MPIEXEC=${MPIEXEC_EXECUTABLE})
function(mpx_add_pytest name folder ranks_per_host)
  add_test(NAME Python.${name} COMMAND ${ARGN} -m pytest -q -rs ${CMAKE_CURRENT_SOURCE_DIR}/${folder})
  # The cost starts these long ones first, so that none ends the run alone.
  set_tests_properties(Python.${name} PROPERTIES LABELS python TIMEOUT 900 COST 100
    ENVIRONMENT "${python_environment};MPX_RANKS_PER_HOST=${ranks_per_host}")
  if(folder MATCHES "ranks|backend|trainers")
    set_tests_properties(Python.${name} PROPERTIES PROCESSORS 2 ENVIRONMENT_MODIFICATION PYTEST_ADDOPTS=set:-x)
  endif()
endfunction()

mpx_add_pytest(Alone alone 0 ${Python_EXECUTABLE})
mpx_add_pytest(TheExampleOnFewerRanks example 0 ${Python_EXECUTABLE})
mpx_add_pytest(Launchers launchers 0 ${Python_EXECUTABLE})
mpx_add_pytest(Waits waits 0 ${Python_EXECUTABLE})
set(torchrun ${Python_EXECUTABLE} -m torch.distributed.run --standalone --local-addr 127.0.0.1)
mpx_add_pytest(TorchrunOn3RanksOf2Hosts ranks 2 ${torchrun} --nproc-per-node 3)
mpx_add_pytest(TheBackendOn3RanksOf2Hosts backend 2 ${torchrun} --nproc-per-node 3)
mpx_add_pytest(TheTrainersUnderMpxRun trainers 0 ${torchrun} --nproc-per-node 2 -m mpx.run)
add_test(NAME Python.SomeOfPyTorchsOwnTestsPassOnTheBackend COMMAND ${Python_EXECUTABLE}
  ${PROJECT_SOURCE_DIR}/scripts/torch_suite.py "^test_(all_reduce|all_gather|broadcast|send_recv|ddp_hook_parity_allreduce|DistributedDataParallelCPU)")
set_tests_properties(Python.SomeOfPyTorchsOwnTestsPassOnTheBackend PROPERTIES LABELS python
  TIMEOUT 900 COST 100 PROCESSORS 2 ENVIRONMENT "${python_environment}")
if(TARGET mpx-bench)
  mpx_add_pytest(TheManualsCommands manual 0 ${Python_EXECUTABLE})
endif()
if(MPX_HAS_MPI)
  mpx_add_pytest(MpirunOn2Ranks ranks 0 ${MPIEXEC_EXECUTABLE} -n 2 ${Python_EXECUTABLE})
endif()

add_test(NAME Python.ABuildThatLacksALibraryNamesItsPackage COMMAND ${CMAKE_COMMAND} -S ${PROJECT_SOURCE_DIR}
  -B ${CMAKE_CURRENT_BINARY_DIR}/lacking -G ${CMAKE_GENERATOR} -DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON)
set_tests_properties(Python.ABuildThatLacksALibraryNamesItsPackage PROPERTIES LABELS python
  PASS_REGULAR_EXPRESSION "Install[ \n]+libhwy-dev")

add_test(NAME Python.TheMutantsFitTheSources
  COMMAND ${Python_EXECUTABLE} ${PROJECT_SOURCE_DIR}/scripts/mutate.py --list)
set_tests_properties(Python.TheMutantsFitTheSources PROPERTIES LABELS python)

# The script works on the preset's build.
if(MPX_HAS_MPI AND PROJECT_BINARY_DIR STREQUAL ${PROJECT_SOURCE_DIR}/build/test)
  add_test(NAME Compat.TheLastReleasesProgramsWork COMMAND ${PROJECT_SOURCE_DIR}/scripts/compat.sh)
  set_tests_properties(Compat.TheLastReleasesProgramsWork PROPERTIES LABELS compat TIMEOUT 900 COST 100
    ENVIRONMENT "${environment}")
endif()
