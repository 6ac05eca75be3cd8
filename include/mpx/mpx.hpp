// Everything in mpx that needs neither mpi.h nor CUDA headers.
#pragma once

#include "mpx/buffer.hpp"
#include "mpx/communicator.hpp"
#include "mpx/dtype.hpp"
#include "mpx/error.hpp"
#include "mpx/local.hpp"
#include "mpx/op.hpp"
#include "mpx/options.hpp"
#include "mpx/result.hpp"
#include "mpx/transport.hpp"
#include "mpx/version.hpp"
