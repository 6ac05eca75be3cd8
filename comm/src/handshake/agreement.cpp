#include "comm/agreement.hpp"

#include <xxhash.h>

#include <new>
#include <numeric>

#include "topology/group.hpp"

namespace mpx::detail {

Fault attempt_together(const Communicator& comm, const std::function<void()>& action) {
  try {
    action();
  } catch (const OutOfStep&) {
    throw;
  } catch (const Error& error) {
    if (has_failed(comm) || error.code() == ErrorCode::aborted) throw;
    return error;
  }
  return std::nullopt;
}

std::vector<std::string> gather_texts(const Communicator& comm, std::string_view operation,
                                      std::string_view own) {
  struct Promise {
    std::uint64_t bytes;
    std::uint64_t checksum;
  };
  const auto checksum = [](std::string_view text) { return XXH3_64bits(text.data(), text.size()); };
  const std::vector<Promise> promises =
      agree(comm, {operation}, Promise{own.size(), checksum(own)});
  GatherOptions options;
  std::string all;
  const auto allocate = [&] {
    for (const Promise& promise : promises) {
      if (promise.bytes >> 40 != 0) throw std::bad_alloc();
      options.counts.push_back(promise.bytes);
    }
    all.resize(std::accumulate(options.counts.begin(), options.counts.end(), std::size_t{0}));
  };
  agree(comm, {operation, attempt(allocate)});
  comm.allgather(ConstBuffer{own.data(), own.size(), DType::uint8},
                 Buffer{all.data(), all.size(), DType::uint8}, options);
  std::vector<std::string> texts;
  const auto verify = [&] {
    texts = split_texts(all.data(), options.counts);
    for (std::size_t rank = 0; rank < texts.size(); ++rank) {
      if (checksum(texts[rank]) == promises[rank].checksum) continue;
      throw Error(ErrorCode::format,
                  "what rank " + std::to_string(rank) + " sent was damaged in transit");
    }
  };
  agree(comm, {operation, attempt(verify)});
  return texts;
}

}  // namespace mpx::detail
