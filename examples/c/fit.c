// Fits a vector to the mean of the ranks' targets, with a loss scale and the sharded AdamW.
//
//   cc -std=c99 fit.c $(pkg-config --cflags --libs mpx) -o fit
//   mpirun -n 2 ./fit CHECKPOINT_DIRECTORY
//
// A second run resumes from the checkpoint, on any number of ranks.
#include <mpx/mpx_mpi.h>
#include <stdio.h>

#define COUNT 1000
#define STEPS 200

static float weights[COUNT];
static float gradients[COUNT];

static void check(mpx_error_t code) {
  if (code == MPX_SUCCESS) return;
  fprintf(stderr, "%s\n", mpx_last_error());
  MPI_Abort(MPI_COMM_WORLD, code);
}

// The gradient of half the squared distance to `target`, times the loss scale.
static void backward(float target, float scale) {
  for (int i = 0; i < COUNT; ++i) gradients[i] = scale * (weights[i] - target);
}

static void train(mpx_comm_t comm, const char* directory) {
  const mpx_buffer_t value = MPX_BUFFER_INIT(weights, COUNT, MPX_DTYPE_FP32, MPX_MEMORY_HOST);
  const mpx_buffer_t gradient = MPX_BUFFER_INIT(gradients, COUNT, MPX_DTYPE_FP32, MPX_MEMORY_HOST);
  const mpx_parameter_t parameter = MPX_PARAMETER_INIT("weights", &value, &gradient);
  mpx_adamw_options_t options = MPX_ADAMW_OPTIONS_INIT;
  options.lr = 0.05;
  options.weight_decay = 0;

  int rank = 0;
  mpx_scaler_t scaler = NULL;
  mpx_adamw_t adamw = NULL;
  mpx_manifest_t saved = NULL;
  check(mpx_comm_rank(comm, &rank));
  check(mpx_scaler_create(comm, NULL, &scaler));
  check(mpx_adamw_create(comm, &parameter, 1, NULL, 0, &options, &adamw));
  check(mpx_checkpoint_inspect(directory, comm, &saved));
  if (saved != NULL) check(mpx_checkpoint_load(directory, adamw, scaler, NULL, 0, NULL));
  mpx_manifest_destroy(saved);

  for (int step = 0; step < STEPS; ++step) {
    float scale = 0;
    check(mpx_scaler_scale(scaler, &scale));
    backward((float)(rank + 1), scale);
    check(mpx_adamw_step(adamw, scaler, NULL, NULL));
  }
  check(mpx_checkpoint_save(directory, adamw, scaler, NULL, 0));

  int64_t steps = 0;
  check(mpx_adamw_get_step_count(adamw, 0, &steps));
  if (rank == 0) printf("after %lld steps, the weights are %.2f\n", (long long)steps, weights[0]);
  mpx_adamw_destroy(adamw);
  mpx_scaler_destroy(scaler);
}

int main(int argc, char** argv) {
  if (argc != 2) {
    fprintf(stderr, "usage: %s CHECKPOINT_DIRECTORY\n", argv[0]);
    return 2;
  }
  MPI_Init(&argc, &argv);
  mpx_comm_t comm = NULL;
  check(mpx_comm_from_mpi(MPI_COMM_WORLD, NULL, &comm));
  train(comm, argv[1]);
  mpx_comm_destroy(comm);
  MPI_Finalize();
  return 0;
}
