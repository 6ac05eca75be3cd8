#include "mpx/fp8_scaler.hpp"

#include <bit>
#include <cmath>

#include "device_amaxes.hpp"
#include "reduce/arguments.hpp"
#include "reduce/float_mode.hpp"
#include "reduce/json_writer.hpp"
#include "scaler/fp8_state.hpp"

namespace mpx {
namespace {

using detail::Fp8State;
using detail::Fp8Tensor;

Fp8Tensor& tensor_named(Fp8State& state, std::string_view name, TensorRole role) {
  const std::string_view role_name = to_string(role);
  auto found = state.tensors.find(name);
  if (found == state.tensors.end()) {
    detail::check_name(name, "tensor");
    found = state.tensors.emplace(name, Fp8Tensor{role}).first;
  }
  if (found->second.role != role) {
    detail::reject("fp8 tensor '" + std::string(name) + "' has the role " +
                   std::string(to_string(found->second.role)) + ", not " + std::string(role_name) +
                   "; give each role a name of its own");
  }
  return found->second;
}

const Fp8Tensor& known_tensor(const Fp8State& state, std::string_view name) {
  const auto found = state.tensors.find(name);
  if (found == state.tensors.end())
    detail::reject("there is no fp8 tensor '" + std::string(name) +
                   "'; cast() or observe() it first");
  return found->second;
}

// Null for the host.
detail::DeviceAmaxes* amaxes_on(const Device& device, Fp8State& state) {
  if (device.memory() == Memory::host) return nullptr;
  if (!state.on_device) state.on_device = std::make_shared<detail::DeviceAmaxes>(device);
  if (state.on_device->device() == device) return state.on_device.get();
  detail::reject("the input is on " + to_string(device) + ", but this scaler's tensors are on " +
                 to_string(state.on_device->device()));
}

// Collective. Afterwards all ranks know every tensor.
void share_names(const Communicator& comm, Fp8State& state) {
  std::string mine;
  for (const auto& [name, tensor] : state.tensors) {
    if (!tensor.shared)
      mine.append(1, static_cast<char>('0' + static_cast<int>(tensor.role)))
          .append(name)
          .push_back('\0');
  }
  Fp8State all = state;
  const std::vector<std::string> lists = detail::gather_texts(comm, "Fp8Scaler::update", mine);
  detail::agree(
      comm,
      {"Fp8Scaler::update", detail::attempt([&] {
         for (std::string_view rest : lists) {
           while (!rest.empty()) {
             const std::string_view entry = rest.substr(0, rest.find('\0'));
             tensor_named(all, entry.substr(1), static_cast<TensorRole>(entry[0] - '0')).shared =
                 true;
             rest.remove_prefix(entry.size() + 1);
           }
         }
       })});
  state = std::move(all);
}

// Collective. The amaxes of the shared tensors, and last whether any rank has another tensor.
std::vector<std::int32_t> largest_amaxes(const Communicator& comm, const Fp8State& state) {
  std::vector<std::int32_t> amaxes;
  amaxes.reserve(state.tensors.size() + 1);
  for (const auto& [name, tensor] : state.tensors) {
    if (tensor.shared) amaxes.push_back(detail::rank_of(tensor.amax));
  }
  amaxes.push_back(amaxes.size() < state.tensors.size() ? 1 : 0);
  comm.allreduce(Buffer{amaxes.data(), amaxes.size(), DType::int32}, {.op = Op::max});
  return amaxes;
}

}  // namespace

Fp8Scaler::Fp8Scaler(const Communicator& comm, const Fp8Options& options) try
    : comm_(comm), state_(std::make_unique<Fp8State>(Fp8State{options})) {
  detail::agree(comm, {"Fp8Scaler", detail::attempt([&] { detail::check_options(options); }),
                       [&](detail::Fingerprint& fingerprint) { state_->describe(fingerprint); }});
} catch (const std::exception&) {
  detail::fail_collectively("Fp8Scaler", comm);
}

Fp8Scaler::Fp8Scaler(Fp8Scaler&& other) noexcept = default;
Fp8Scaler& Fp8Scaler::operator=(Fp8Scaler&& other) noexcept = default;
Fp8Scaler::~Fp8Scaler() = default;

const Fp8Options& Fp8Scaler::options() const { return state_->options; }

DType Fp8Scaler::dtype(TensorRole role) const { return state_->dtype(role); }

float Fp8Scaler::scale(std::string_view name) const {
  return state_->scale(known_tensor(*state_, name));
}

float Fp8Scaler::inverse_scale(std::string_view name) const {
  const detail::StandardFloatMode mode;
  return detail::StandardFloatMode::settled(1 / scale(name));
}

std::vector<float> Fp8Scaler::history(std::string_view name) const {
  return known_tensor(*state_, name).history;
}

Result Fp8Scaler::cast(std::string_view name, TensorRole role, const ConstBuffer& input,
                       const Buffer& output, const LocalOptions& options) {
  const Stream stream = options.stream;
  detail::Place place(stream);
  detail::check_pair(input, output, place);
  place.reject_capture();
  if (output.dtype != dtype(role)) {
    detail::reject("the output is " + std::string(to_string(output.dtype)) + ", but recipe " +
                   std::string(to_string(state_->options.recipe)) + " makes a " +
                   std::string(to_string(role)) + " tensor " + std::string(to_string(dtype(role))));
  }
  detail::DeviceAmaxes* const on_device = amaxes_on(place.device(), *state_);
  Fp8Tensor& tensor = tensor_named(*state_, name, role);
  tensor.observe(0);
  float* const amax = on_device != nullptr ? on_device->place_of(name) : &*tensor.amax;
  detail::LocalCall call(place, options.status);
  call.kernels().saturate({.source = detail::source_of(input),
                           .scale = state_->scale(tensor),
                           .out = output.dtype,
                           .sink = output.data,
                           .count = output.count,
                           .amax = amax,
                           .status = call.status()},
                          stream);
  const Result result = call.finish();
  if (on_device != nullptr) on_device->note(result, stream);
  return result;
}

void Fp8Scaler::observe(std::string_view name, TensorRole role, float amax) {
  detail::check_value(!(amax < 0), "amax", amax, "0 or more");
  tensor_named(*state_, name, role).observe(amax);
}

void Fp8Scaler::update() try {
  const detail::StandardFloatMode mode;
  if (state_->on_device) state_->on_device->collect(*state_);
  std::vector<std::int32_t> amaxes = largest_amaxes(comm_, *state_);
  if (amaxes.back() != 0) {
    share_names(comm_, *state_);
    amaxes = largest_amaxes(comm_, *state_);
  }
  auto amax = amaxes.begin();
  for (auto& [name, tensor] : state_->tensors) {
    if (*amax != detail::kUnseen) state_->add_to_history(tensor, std::bit_cast<float>(*amax));
    tensor.amax.reset();
    ++amax;
  }
} catch (const std::exception&) {
  detail::fail_collectively("Fp8Scaler::update", comm_);
}

}  // namespace mpx
