#include "mpx/grad_norm.hpp"

#include <cmath>
#include <string>

#include "comm/agreement.hpp"

#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "scaler/norm.hpp"

namespace mpx {
namespace {

using detail::PartialNorm;

PartialNorm own_part(ConstBufferList gradients, const NormOptions& options) {
  detail::check_norm_type(options.norm_type);
  detail::check_value(options.scale > 0 && std::isfinite(options.scale), "scale", options.scale,
                      "finite and above 0");
  detail::Place place(options.stream);
  std::vector<ConstBuffer> counted(gradients.size());
  for (std::size_t i = 0; i < gradients.size(); ++i) {
    counted[i] = gradients[i];
    detail::about_buffer(i, [&] { detail::check_floats(counted[i], "the gradient", place); });
  }
  for (const std::size_t index : options.replicas) {
    if (index >= counted.size()) {
      detail::reject("replicas lists buffer " + std::to_string(index) + ", but there are " +
                     std::to_string(counted.size()));
    }
    counted[index] = {};
  }
  place.reject_capture();
  return detail::measure_norm(counted, options.norm_type, place);
}

// `check` has the caller's own checks.
float agreed_norm(const Communicator& comm, std::string_view what, ConstBufferList gradients,
                  double max_norm, const NormOptions& options, const std::function<void()>& check) {
  PartialNorm mine;
  const detail::Fault fault = detail::attempt([&] {
    mine = own_part(gradients, options);
    check();
  });
  const auto describe = [&](detail::Fingerprint& fingerprint) {
    fingerprint.add("norm_type", options.norm_type);
    fingerprint.add("sharded", options.sharded);
    fingerprint.add("scale", options.scale);
    fingerprint.add("max_norm", max_norm);
  };
  std::vector<PartialNorm> parts = detail::agree(comm, {what, fault, describe}, mine);
  // Replicas that differ, through one rank's NaN say, all get the largest of their norms.
  if (!options.sharded) {
    for (PartialNorm& part : parts)
      part = {detail::combine_norms({&part, 1}, options.norm_type), 1};
  }
  const double norm = detail::combine_norms(parts, options.sharded ? options.norm_type : INFINITY);
  return static_cast<float>(norm * options.scale);
}

}  // namespace

float grad_norm(const Communicator& comm, ConstBufferList gradients,
                const NormOptions& options) try {
  const detail::StandardFloatMode mode;
  return agreed_norm(comm, "grad_norm", gradients, 0, options, [] {});
} catch (const std::exception&) {
  detail::fail_collectively("grad_norm", comm);
}

float clip_grad_norm(const Communicator& comm, BufferList gradients, double max_norm,
                     const NormOptions& options) try {
  const detail::StandardFloatMode mode;
  detail::Place place(options.stream);
  const float norm = agreed_norm(comm, "clip_grad_norm", gradients, max_norm, options, [&] {
    detail::check_max_norm(max_norm, "max_norm");
    detail::check_pairs(gradients, gradients, place);
  });
  const float factor = detail::clip_factor(norm, max_norm);
  if (factor == 1) return norm;
  detail::LocalCall call(place);
  for (const Buffer& gradient : gradients)
    detail::convert_pair(call, gradient.times(factor), gradient, options.stream);
  call.finish();
  return norm;
} catch (const std::exception&) {
  detail::fail_collectively("clip_grad_norm", comm);
}

}  // namespace mpx
