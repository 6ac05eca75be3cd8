#include "comm/agreement.hpp"

#include <xxhash.h>

#include <algorithm>
#include <new>
#include <numeric>

#include "reduce/arguments.hpp"
#include "reduce/runtime/errors.hpp"
#include "topology/group.hpp"

namespace mpx::detail {
namespace {

struct Record {
  std::uint64_t hash = 0;
  std::uint64_t error = 0;  // An ErrorCode, or 0.
  Share share = {};
};

Terms terms_of(std::string_view what, const Describe& describe, bool as_text) {
  Terms terms(as_text);
  terms.add("the call", what);
  if (describe) describe(terms);
  return terms;
}

// Finds the first line on which the ranks differ, by halving, so that no rank needs another's list.
std::string explain(const Communicator& comm, const std::vector<Terms::Line>& lines) {
  const auto agree_on_first = [&](std::size_t count) {
    Terms start(false);
    for (std::size_t i = 0; i < std::min(count, lines.size()); ++i) start.add({}, lines[i].value);
    const std::vector<std::uint64_t> hashes = gather(comm, start.hash());
    return all_equal(hashes);
  };
  const std::vector<std::size_t> sizes = gather(comm, lines.size());
  std::size_t agreed = 0;
  for (std::size_t differs = *std::max_element(sizes.begin(), sizes.end()); agreed + 1 < differs;) {
    const std::size_t middle = std::midpoint(agreed, differs);
    (agree_on_first(middle) ? agreed : differs) = middle;
  }
  const Terms::Line line = agreed < lines.size() ? lines[agreed] : Terms::Line();
  const std::vector<std::string> names = gather_texts(comm, line.name);
  return *std::max_element(names.begin(), names.end()) + " differs: " +
         values_by_rank(gather_texts(comm, line.value.empty() ? "none" : line.value));
}

}  // namespace

void Terms::about(std::string_view kind, std::string_view name) {
  if (!as_text_) return;
  subject_ = kind.empty() ? "" : " of " + std::string(kind) + " '" + std::string(name) + "'";
}

void Terms::add(std::string_view name, std::string_view value) {
  hash_ = XXH3_64bits_withSeed(value.data(), value.size(), hash_);
  if (as_text_) lines_.push_back({std::string(name) + subject_, std::string(value)});
}

void Terms::add(std::string_view name, double value) {
  if (value == 0) value = 0;  // Without its sign.
  if (as_text_) return add(name, number_text(value));
  add(name, {reinterpret_cast<const char*>(&value), sizeof value});
}

Fault attempt(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return out_of_memory();
  }
  return std::nullopt;
}

Fault attempt_together(const Communicator& comm, const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (has_failed(comm) || error.code() == ErrorCode::aborted) throw;
    return error;
  }
  return std::nullopt;
}

std::vector<Share> agree(const Communicator& comm, std::string_view what, const Fault& fault,
                         const Describe& describe, const Share& share) {
  // First, so that an operation which ends here cannot fail on one rank alone.
  std::vector<Share> shares;
  shares.reserve(comm.size());
  const std::vector<Record> records =
      gather(comm, fault ? Record{.error = static_cast<std::uint64_t>(fault->code())}
                         : Record{.hash = terms_of(what, describe, false).hash(), .share = share});
  for (const Record& record : records) {
    if (record.error == 0) continue;
    const std::string prefix = std::string(what) + ": ";
    // A fault that was agreed on a narrower communicator has the prefix already.
    std::string_view text = fault ? fault->what() : "";
    if (text.starts_with(prefix)) text.remove_prefix(prefix.size());
    const std::vector<std::string> faults = gather_texts(comm, text);
    throw Error(static_cast<ErrorCode>(record.error),
                prefix + (all_equal(faults) ? faults[0] : faults_by_rank(faults)));
  }
  for (const Record& record : records) {
    if (record.hash != records[0].hash) {
      throw Error(ErrorCode::mismatch,
                  std::string(what) + ": " + explain(comm, terms_of(what, describe, true).lines()));
    }
    shares.push_back(record.share);
  }
  return shares;
}

std::vector<std::string> gather_texts(const Communicator& comm, std::string_view mine) {
  const GatherOptions options{.counts = gather(comm, mine.size())};
  std::string all(std::accumulate(options.counts.begin(), options.counts.end(), std::size_t{0}),
                  '\0');
  comm.allgather(ConstBuffer{mine.data(), mine.size(), DType::uint8},
                 Buffer{all.data(), all.size(), DType::uint8}, options);
  return split_texts(all.data(), options.counts);
}

std::vector<std::string> gather_documents(const Communicator& comm, std::string_view what,
                                          std::string_view mine) {
  const auto checksum = [](std::string_view text) {
    return static_cast<double>(XXH3_64bits(text.data(), text.size()) >> 11);
  };
  const std::vector<Share> promised =
      agree(comm, what, {}, {}, {static_cast<double>(mine.size()), checksum(mine)});
  GatherOptions options;
  std::string all;
  std::vector<std::string> texts;
  agree(comm, what, attempt([&] {
          for (const Share& share : promised) {
            if (!(share[0] >= 0 && share[0] < 0x1p40)) throw std::bad_alloc();
            options.counts.push_back(static_cast<std::size_t>(share[0]));
          }
          all.resize(std::accumulate(options.counts.begin(), options.counts.end(), std::size_t{0}));
        }));
  comm.allgather(ConstBuffer{mine.data(), mine.size(), DType::uint8},
                 Buffer{all.data(), all.size(), DType::uint8}, options);
  agree(comm, what, attempt([&] {
          texts = split_texts(all.data(), options.counts);
          for (std::size_t rank = 0; rank < texts.size(); ++rank) {
            if (checksum(texts[rank]) == promised[rank][1]) continue;
            throw Error(ErrorCode::format,
                        "what rank " + std::to_string(rank) + " sent was damaged in transit");
          }
        }));
  return texts;
}

}  // namespace mpx::detail
