#include "checkpoint/restorer.hpp"

#include <algorithm>
#include <map>

#include "reduce/arguments.hpp"
#include "reduce/names.hpp"
#include "state/access.hpp"
#include "state/formats.hpp"
#include "state/values.hpp"

namespace mpx::detail {
namespace {

// Elements that are converted at a time.
constexpr std::size_t kRestoredCount = std::size_t{1} << 20;

[[noreturn]] void mismatch(const std::string& message) {
  throw Error(ErrorCode::mismatch, message);
}

template <class Stored>
std::string near(std::string_view name, const std::map<std::string_view, Stored>& by_name) {
  std::vector<std::string_view> names;
  names.reserve(by_name.size());
  for (const auto& entry : by_name) names.push_back(entry.first);
  return near_names(name, names);
}

bool same_encoding(const BlockFormat& a, const BlockFormat& b) {
  return a.dtype == b.dtype &&
         (!is_scaled(a.dtype) ||
          (a.scale == b.scale && a.block_size == b.block_size && a.target == b.target));
}

std::byte* room(std::vector<float>& storage, std::size_t bytes) {
  storage.resize(std::max(storage.size(), bytes / sizeof(float) + 1));
  return reinterpret_cast<std::byte*>(storage.data());
}

}  // namespace

std::optional<std::size_t> shard_of(const StoredBuffer& buffer, const Communicator& comm) {
  if (!buffer.per_rank) return 0;
  if (std::ssize(buffer.counts) == comm.size()) return comm.rank();
  return std::nullopt;
}

Restorer::Restorer(const Path& directory, const Manifest& manifest, Optimizer& optimizer,
                   std::span<const NamedBuffer> buffers)
    : manifest_(manifest),
      optimizer_(optimizer),
      buffers_(buffers),
      reader_(directory, manifest.shards),
      options_(manifest.options) {
  options_.state = optimizer.options.state;
  options_.block_size = optimizer.options.block_size;
  options_.master = optimizer.options.master;
  options_.grad_shard = optimizer.options.grad_shard;
  options_.compare_every = optimizer.options.compare_every;
  about([&] { return directory.string(); },
        [&] {
          match_parameters();
          match_buffers();
        });
}

void Restorer::match_parameters() {
  std::map<std::string_view, const StoredParameter*> unmatched;
  for (const StoredParameter& stored : manifest_.parameters) unmatched[stored.name] = &stored;
  bool other_state = false;
  for (const Parameter& parameter : optimizer_.parameters) {
    const auto found = unmatched.extract(parameter.name);
    if (!found) {
      for (const Parameter& other : optimizer_.parameters) unmatched.erase(other.name);
      mismatch("the checkpoint has no " + title(parameter.name) + near(parameter.name, unmatched));
    }
    const StoredParameter& stored = *sources_.emplace_back(found.mapped());
    if (stored.shape && parameter.shape && stored.shape != parameter.shape) {
      mismatch(title(parameter.name) + " has the shape " + shape_text(*parameter.shape) + ", but " +
               shape_text(*stored.shape) + " in the checkpoint");
    }
    if (stored.count != parameter.value.count) {
      mismatch(title(parameter.name) + " has " + std::to_string(parameter.value.count) +
               " elements, but " + std::to_string(stored.count) + " in the checkpoint");
    }
    if (stored.group != parameter.group) {
      mismatch(title(parameter.name) + " is in group '" + parameter.group + "', but in group '" +
               stored.group + "' in the checkpoint");
    }
    other_state |= hyperparameters(options_, stored.group).amsgrad !=
                   hyperparameters(optimizer_.options, stored.group).amsgrad;
  }
  if (!unmatched.empty())
    mismatch("the checkpoint has " + title(unmatched.begin()->first) +
             ", which the optimizer lacks");
  if (other_state)
    new_shard_.emplace(optimizer_.parameters, options_, optimizer_.shard.parts(),
                       optimizer_.comm.rank(), optimizer_.device);
}

void Restorer::match_buffers() {
  std::map<std::string_view, const StoredBuffer*> by_name;
  for (const StoredBuffer& stored : manifest_.buffers) by_name[stored.name] = &stored;
  for (const NamedBuffer& named : buffers_) {
    const std::string subject = "buffer '" + named.name + "'";
    const auto found = by_name.find(named.name);
    if (found == by_name.end())
      mismatch("the checkpoint has no " + subject + near(named.name, by_name));
    const StoredBuffer* const stored = found->second;
    if (stored->per_rank != named.per_rank)
      mismatch(subject + (stored->per_rank ? " was" : " was not") + " saved per rank");
    const std::optional<std::size_t> shard =
        buffer_shards_.emplace_back(shard_of(*stored, optimizer_.comm));
    if (!shard ||
        (stored->dtype == named.buffer.dtype && stored->counts[*shard] == named.buffer.count))
      continue;
    mismatch(subject + " is " + std::to_string(named.buffer.count) + " of " +
             std::string(to_string(named.buffer.dtype)) + ", but " +
             std::to_string(stored->counts[*shard]) + " of " +
             std::string(to_string(stored->dtype)) + " in the checkpoint");
  }
}

void Restorer::verify() {
  const Shard& own = new_shard_ ? *new_shard_ : optimizer_.shard;
  // Open the files now, before another job's save can remove them.
  for (const Part& part : own.parts()) {
    if (own.holding(part) == nullptr) continue;
    for_each_overlap(*sources_[part.parameter], part.first, part.first + part.count,
                     [&](const Part& stored, auto...) { reader_.open(stored.owner); });
  }
  for (const std::optional<std::size_t>& shard : buffer_shards_) {
    if (shard) reader_.open(*shard);
  }
  // Also verify what perhaps no rank loads: files without parts, and buffers not asked for.
  for (std::size_t shard = optimizer_.comm.rank(); shard < manifest_.shards.size();
       shard += optimizer_.comm.size()) {
    reader_.open(shard);
    for (const StoredBuffer& stored : manifest_.buffers) {
      if (shard >= stored.counts.size()) continue;
      reader_.read(shard, buffer_tensor(stored.name, stored.dtype, stored.counts[shard]), 0,
                   stored.counts[shard], nullptr);
    }
  }
  read_all(own, /*keep=*/false);
}

void Restorer::restore() {
  if (new_shard_) optimizer_.shard = std::move(*new_shard_);
  optimizer_.options = options_;
  optimizer_.edits.clear();
  optimizer_.steps.edit([&](std::span<std::int64_t> steps) {
    for (std::size_t i = 0; i < sources_.size(); ++i) steps[i] = sources_[i]->steps;
  });
  read_all(optimizer_.shard, /*keep=*/true);
}

void Restorer::read_all(const Shard& shard, bool keep) {
  for (const Part& part : shard.parts()) {
    const Holding* held = shard.holding(part);
    if (held == nullptr) continue;
    const StoredParameter& source = *sources_[part.parameter];
    read_masters(part, *held, keep);
    // The first moment last, since adaptive8 stores it relative to the second.
    for (std::size_t i = held->moment_count; i-- > 0;) {
      if (same_encoding(manifest_.formats_of(source).formats[i], held->moments[i].format)) {
        copy_moment(part, i, held->moments[i], keep);
      } else {
        convert_moment(part, i, *held, keep);
      }
    }
  }
  for (std::size_t i = 0; i < buffers_.size(); ++i) {
    const auto& [name, buffer, per_rank] = buffers_[i];
    if (!buffer_shards_[i]) continue;
    reader_.read(*buffer_shards_[i], buffer_tensor(name, buffer.dtype, buffer.count), 0,
                 buffer.count, keep ? buffer.data : nullptr,
                 kernels_of(buffer, optimizer_.comm.device()));
  }
}

void Restorer::read_masters(const Part& part, const Holding& held, bool keep) {
  const StoredParameter& source = *sources_[part.parameter];
  const Parameter& parameter = optimizer_.parameters[part.parameter];
  for (std::size_t done = 0; done < part.count; done += kRestoredCount) {
    const std::size_t count = std::min(kRestoredCount, part.count - done);
    room(values_, count * sizeof(float));
    reader_.read_masters(source, part.first + done, {values_.data(), count});
    if (keep) {
      store_masters(values_.data(), held.slice(done, count), optimizer_.kernels());
    } else if (parameter.value.dtype != source.dtype) {
      check_masters({values_.data(), count}, part.first + done, parameter, ErrorCode::mismatch);
    }
  }
}

// `first` is an element of the parameter, and starts a block. Null codes and scales only verify.
void Restorer::read_blocks(const Part& stored, std::size_t moment, std::size_t first,
                           std::size_t count, const Quantized& to, Kernels& kernels) {
  const std::string& name = manifest_.parameters[stored.parameter].name;
  first -= stored.first;
  reader_.read(stored.owner, codes_tensor(name, stored, moment, to.format), first, count, to.codes,
               kernels);
  if (!is_scaled(to.format.dtype)) return;
  reader_.read(stored.owner, scales_tensor(name, stored, moment, to.format),
               blocks_in(to.format, first), blocks_in(to.format, count), to.scales, kernels);
}

void Restorer::copy_moment(const Part& part, std::size_t moment, const Quantized& to, bool keep) {
  for_each_overlap(*sources_[part.parameter], part.first, part.first + part.count,
                   [&](const Part& stored, std::size_t first, std::size_t count) {
                     read_blocks(stored, moment, first, count,
                                 keep ? to.from(first - part.first) : Quantized{to.format},
                                 optimizer_.kernels());
                   });
}

void Restorer::convert_moment(const Part& part, std::size_t moment, const Holding& to, bool keep) {
  const StoredParameter& source = *sources_[part.parameter];
  const std::array formats = manifest_.formats_of(source).formats;
  const std::size_t last_needed = is_adaptive(formats[moment].dtype) ? kSecond : moment;
  for (std::size_t done = 0; done < part.count; done += kRestoredCount) {
    // The stored block of the chunk's first element may start before it.
    const std::size_t count = std::min(kRestoredCount, part.count - done);
    const std::size_t lead = (part.first + done) % formats[moment].block_size;
    const std::size_t begin = part.first + done - lead;
    Moments staged;
    for (std::size_t i = moment; i <= last_needed; ++i) {
      staged[i] = {formats[i], room(codes_[i], (lead + count) * width(formats[i].dtype)),
                   room(scales_[i], scale_bytes(formats[i], lead + count))};
      for_each_overlap(source, begin, begin + lead + count,
                       [&](const Part& stored, std::size_t first, std::size_t length) {
                         read_blocks(stored, i, first, length, staged[i].from(first - begin),
                                     host_kernels());
                       });
    }
    if (!keep) continue;
    room(values_, (lead + count) * sizeof(float));
    load_moment(staged, moment, {values_.data(), lead + count}, host_kernels());
    store_moment({values_.data() + lead, count}, moment, to.slice(done, count).moments,
                 optimizer_.kernels());
  }
}

}  // namespace mpx::detail
