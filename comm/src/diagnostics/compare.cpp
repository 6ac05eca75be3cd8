// Each rank hashes each buffer, and the ranks gather one combined hash each. Only if those differ
// do they gather the hashes of all buffers, and take a majority vote on each.
#include "comm/compare.hpp"

#include <xxhash.h>

#include "reduce/arguments.hpp"
#include "reduce/runtime/place.hpp"
#include "reduce/runtime/profiler.hpp"
#include "topology/group.hpp"

namespace mpx {
namespace detail {
namespace {

using Hashes = std::vector<std::uint64_t>;

bool is_on_device(const ConstBuffer& buffer) {
  return buffer.count != 0 && buffer.memory == Memory::device;
}

Hashes hashes_of(ConstBufferList buffers, Stream stream) {
  Place place(stream);
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    about_buffer(i, [&] {
      check_buffer(buffers[i], "it");
      if (is_on_device(buffers[i])) place.add(buffers[i], "it");
    });
  }
  Hashes hashes(buffers.size());
  if (place.device() != Device::cpu()) {
    place.reject_capture();
    Kernels& kernels = place.kernels();
    const std::size_t bytes = hashes.size() * sizeof hashes[0];
    const std::shared_ptr<std::byte> totals = kernels.allocate(bytes);
    for (std::size_t i = 0; i < buffers.size(); ++i) {
      if (is_on_device(buffers[i]))
        kernels.checksum(reinterpret_cast<std::uint64_t*>(totals.get()) + i, buffers[i], stream);
    }
    kernels.wait(stream);
    kernels.download(hashes.data(), totals.get(), bytes);
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const ConstBuffer buffer = buffers[i];
    if (buffer.count != 0 && !is_on_device(buffer)) host_kernels().checksum(&hashes[i], buffer, {});
    hashes[i] += buffer.count * size_of(buffer.dtype);
  }
  return hashes;
}

// `all` has one rank's hashes after another's.
Difference take_votes(const Hashes& all, int ranks) {
  const std::size_t buffers = all.size() / ranks;
  Difference difference;
  std::vector<std::optional<std::uint64_t>> votes(ranks);
  for (std::size_t i = 0; i < buffers; ++i) {
    for (int rank = 0; rank < ranks; ++rank) votes[rank] = all[rank * buffers + i];
    const std::vector<int> outliers = outlier_ranks(votes);
    if (outliers.empty()) continue;
    difference.indices.push_back(i);
    difference.outlier_ranks.insert(difference.outlier_ranks.end(), outliers.begin(),
                                    outliers.end());
    sort_ranks(difference.outlier_ranks);
  }
  return difference;
}

}  // namespace

std::optional<Difference> compare(const Communicator& comm, ConstBufferList buffers, Stream stream,
                                  const Agreement& agreement,
                                  const std::function<std::string(std::size_t)>& title) {
  const ProfiledRange range("mpx::compare");
  comm.drain();
  Hashes own;
  Agreement first = agreement;
  if (!first.fault) first.fault = attempt([&] { own = hashes_of(buffers, stream); });
  first.describe = [&](Fingerprint& fingerprint) {
    fingerprint.add("the number of buffers to compare", buffers.size());
    for (std::size_t i = 0; i < buffers.size(); ++i)
      fingerprint.add("whether a buffer is on a GPU", buffers[i].memory == Memory::device);
  };
  const std::size_t bytes = own.size() * sizeof own[0];
  if (all_equal(agree(comm, first, XXH3_64bits(own.data(), bytes)))) return std::nullopt;

  Hashes all;
  Agreement second = {.operation = agreement.operation, .wider = agreement.wider};
  second.fault = attempt([&] { all.resize(own.size() * comm.size()); });
  const ConstBuffer input{own.data(), bytes, DType::uint8};
  const Buffer output{all.data(), bytes * comm.size(), DType::uint8};
  submit(comm, {.collective = Collective::allgather,
                .inputs = std::span(&input, 1),
                .outputs = std::span(&output, 1),
                .agreement = &second});
  Difference difference = take_votes(all, comm.size());
  if (difference.indices.empty()) return std::nullopt;  // It was a hash that arrived damaged.

  const std::size_t more = difference.indices.size() - 1;
  const std::string where = group_of(comm).locate(difference.outlier_ranks);
  difference.message = title(difference.indices[0]) +
                       (more == 0 ? " differs" : " and " + std::to_string(more) + " more differ") +
                       (std::ssize(difference.outlier_ranks) == comm.size()
                            ? " between the ranks, and no majority tells which is right: " + where
                            : " from the other ranks' on " + where);
  return difference;
}

}  // namespace detail

std::optional<Difference> Communicator::compare(ConstBufferList buffers,
                                                const CompareOptions& options) const try {
  return detail::compare(*this, buffers, options.stream, {"compare"},
                         [](std::size_t index) { return "buffer " + std::to_string(index); });
} catch (const std::exception&) {
  detail::fail_collectively("compare", *this);
}

}  // namespace mpx
