// Each tensor goes through the real collective, a piece at a time. Every rank judges one slice of
// a piece, for which it fetches all ranks' values.
#include "replay/replayer.hpp"

#include <array>
#include <cmath>
#include <functional>
#include <optional>
#include <utility>

#include "job/job.hpp"
#include "mpx/mpx.hpp"
#include "oracle/numbers.hpp"
#include "replay/gradient_file.hpp"

namespace mpx::bench {
namespace {

using detail::TensorEntry;

// A multiple of every wire's block, so that cutting changes no result.
constexpr std::size_t kPiece = std::size_t{1} << 18;

template <class T>
Buffer bytes_of(std::span<T> values) {
  return {static_cast<void*>(values.data()), values.size_bytes(), DType::uint8};
}

std::string shape_of(const TensorEntry& tensor) {
  std::string text;
  for (const std::size_t extent : tensor.shape)
    text.append(text.empty() ? "" : ", ").append(std::to_string(extent));
  return std::string("[").append(text).append("]");
}

// One way to sum, in the current tensor.
struct Progress {
  Tally tally;
  double bytes = 0;
  double crossing_bytes = 0;
  double flags = 0;
};

class Replayer {
 public:
  Replayer(const Communicator& comm, const ReplaySettings& settings, const Job* job)
      : comm_(comm), settings_(settings), job_(job), ranks_(comm.size()), rank_(comm.rank()) {
    result_.settings.resize(settings.cases.size());
    result_.rings.resize(settings.dtypes.size());
  }

  Replay run() {
    together([&] { file_.emplace(settings_.files[rank_]); });
    check_same_tensors();
    for (const auto& [name, tensor] : file_->tensors()) {
      if (GradientFile::holds_floats(tensor) && tensor.count > 0) replay_tensor(name, tensor);
    }
    if (result_.tensors == 0)
      throw UsageError(settings_.files[0] + " has no tensor of finite floats to sum");
    return std::move(result_);
  }

 private:
  template <class T>
  std::vector<T> gathered(std::span<T> mine) const {
    std::vector<T> all(mine.size() * ranks_);
    comm_.allgather(bytes_of(mine), bytes_of(std::span(all)));
    return all;
  }

  [[nodiscard]] std::string text_from(int root, std::string text) const {
    std::size_t length = text.size();
    comm_.broadcast(bytes_of(std::span(&length, 1)), root);
    text.resize(length);
    comm_.broadcast(bytes_of(std::span(text)), root);
    return text;
  }

  // Runs `action`, and throws the first rank's fault on all.
  void together(const std::function<void()>& action) const {
    std::string fault;
    try {
      action();
    } catch (const std::runtime_error& error) {
      fault = error.what();
    }
    std::int32_t first = fault.empty() ? comm_.size() : comm_.rank();
    comm_.allreduce(Buffer{&first, 1, DType::int32}, {.op = Op::min});
    if (first < comm_.size()) throw UsageError(text_from(first, fault));
  }

  void check_same_tensors() {
    std::vector<std::string> mine;
    std::string listed;
    std::string skipped;
    std::size_t skips = 0;
    for (const auto& [name, tensor] : file_->tensors()) {
      if (GradientFile::holds_floats(tensor)) {
        listed +=
            mine.emplace_back("'" + printable(name) + "' of shape " + shape_of(tensor)) + '\0';
      } else if (++skips <= 5) {
        skipped += (skipped.empty() ? "" : ", ") + name + " (" + tensor.type + ")";
      }
    }
    if (skips > 5) skipped += " and " + std::to_string(skips - 5) + " more";
    if (skipped = text_from(0, skipped); !skipped.empty())
      result_.notes.push_back("skipped, since they are not floats: " + skipped);

    const std::string first = '\0' + text_from(0, listed);
    together([&] {
      if (first == '\0' + listed) return;
      const auto lacking = [&](std::size_t has, const std::string& tensor, std::size_t lacks) {
        return UsageError(settings_.files[has] + " has the float tensor " + tensor + ", but " +
                          settings_.files[lacks] + " has not");
      };
      for (const std::string& tensor : mine) {
        if (first.find('\0' + tensor + '\0') == std::string::npos) throw lacking(rank_, tensor, 0);
      }
      for (std::size_t at = 1, end = 0; (end = first.find('\0', at)) != std::string::npos;
           at = end + 1) {
        const std::string tensor = first.substr(at, end - at);
        if (std::ranges::count(mine, tensor) == 0) throw lacking(0, tensor, rank_);
      }
    });
  }

  void read(const TensorEntry& tensor, std::size_t first) {
    values_.resize(std::min(kPiece, tensor.count - first));
    together([&] { file_->read(tensor, first, values_); });
  }

  // The largest magnitude on each rank, which is infinite if there is inf or NaN.
  std::vector<double> amaxes(const TensorEntry& tensor) {
    double amax = 0;
    for (std::size_t first = 0; first < tensor.count; first += kPiece) {
      read(tensor, first);
      for (const double value : values_)
        amax = std::isnan(value) ? INFINITY : std::max(amax, std::fabs(value));
    }
    return gathered(std::span(&amax, 1));
  }

  // An 8-bit type gets a power of two for each tensor, the largest under which nothing overflows.
  [[nodiscard]] double scale_for(DType dtype, DType accum, Wire wire, double amax) const {
    if (size_of(dtype) > 1 || amax == 0) return settings_.loss_scale;
    constexpr double kRoundingUp = 1.5;
    double largest_sum =
        std::min<double>(oracle::largest(dtype) / factor(), oracle::largest(accum));
    if (wire == Wire::fp16)
      largest_sum = std::min<double>(largest_sum, oracle::largest(DType::fp16));
    const double room = largest_sum / static_cast<double>(ranks_) / kRoundingUp / amax;
    return std::exp2(std::min(std::floor(std::log2(room)), 1000.0));
  }

  void replay_tensor(const std::string& name, const TensorEntry& tensor) {
    const std::vector<double> all = amaxes(tensor);
    const auto largest = std::ranges::max_element(all);
    if (std::isinf(*largest)) {
      result_.notes.push_back("skipped '" + name + "', which has inf or NaN in " +
                              settings_.files[largest - all.begin()]);
      return;
    }
    ++result_.tensors;
    result_.elements += tensor.count;
    progress_.assign(settings_.cases.size() + settings_.dtypes.size(), {});
    for (std::size_t first = 0; first < tensor.count; first += kPiece) {
      read(tensor, first);
      fetch_slice(*largest);
      for (std::size_t d = 0; d < settings_.dtypes.size(); ++d) {
        const DType dtype = settings_.dtypes[d];
        scale_ = scale_for(dtype, DType::fp32, Wire::exact, *largest);
        run_ring(dtype, progress_[settings_.cases.size() + d]);
        std::optional<Buffer> input;
        for (std::size_t c = 0; c < settings_.cases.size(); ++c) {
          const oracle::Case& setting = settings_.cases[c];
          if (setting.dtype != dtype) continue;
          const double scale = scale_for(dtype, setting.accum, setting.wire, *largest);
          if (std::exchange(scale_, scale) != scale || !input)
            input = rounded(values_, dtype, input_);
          run_mpx(setting, *input, progress_[c]);
        }
      }
    }
    record(name, *largest);
  }

  [[nodiscard]] std::size_t edge(std::size_t rank) const { return values_.size() * rank / ranks_; }

  // Each rank's values of this rank's slice, and their sum.
  void fetch_slice(double amax) {
    slice_ = edge(rank_ + 1) - edge(rank_);
    terms_.resize(ranks_ * slice_);
    if (job_ != nullptr) {
      std::vector<int> edges;
      for (std::size_t rank = 0; rank <= ranks_; ++rank)
        edges.push_back(static_cast<int>(edge(rank)));
      job_->exchange_slices(values_, edges, terms_);
    } else {
      const double* own = values_.data();
      const std::vector<const double*> all = gathered(std::span(&own, 1));
      for (std::size_t rank = 0; rank < ranks_; ++rank)
        std::copy_n(all[rank] + edge(rank_), slice_, terms_.data() + rank * slice_);
      comm_.barrier();
    }
    exact_.assign(slice_, 0);
    unit_ = amax > 0 ? amax : 1;
    for (std::size_t rank = 0; rank < ranks_; ++rank) {
      for (std::size_t i = 0; i < slice_; ++i) exact_[i] += terms_[rank * slice_ + i] / unit_;
    }
  }

  // Scaled, as a backward pass would leave them. `flagged_` says whether they overflowed.
  Buffer rounded(std::span<const double> values, DType dtype, std::vector<float>& storage) {
    floats_.resize(values.size());
    storage.resize(values.size());
    for (std::size_t i = 0; i < values.size(); ++i)
      floats_[i] = static_cast<float>(values[i] * scale_);
    const Buffer buffer{storage.data(), values.size(), dtype};
    flagged_ = convert({floats_.data(), floats_.size()}, buffer).found_inf();
    return buffer;
  }

  [[nodiscard]] double factor() const {
    return settings_.op == Op::mean ? 1 / static_cast<double>(ranks_) : 1;
  }

  void judge(const void* results, DType dtype, Tally& tally) {
    floats_.resize(slice_);
    convert({results, slice_, dtype}, {floats_.data(), slice_});
    for (std::size_t i = 0; i < slice_; ++i) {
      if (!std::isfinite(floats_[i])) {
        ++tally.overflows;
        continue;
      }
      const double error = floats_[i] / scale_ / factor() / unit_ - exact_[i];
      tally.error_squares += error * error;
      tally.squares += exact_[i] * exact_[i];
      tally.nonzero += exact_[i] != 0 ? 1 : 0;
      tally.flushed += exact_[i] != 0 && floats_[i] == 0 ? 1 : 0;
    }
  }

  void run_mpx(const oracle::Case& setting, const Buffer& input, Progress& progress) {
    output_.resize(input.count);
    const Counters before = comm_.counters();
    const Result result =
        comm_.allreduce(input, {output_.data(), input.count, input.dtype},
                        {.op = settings_.op, .accum = setting.accum, .wire = setting.wire});
    const Counters after = comm_.counters();
    const auto crossing =
        static_cast<double>(after.between_hosts.bytes - before.between_hosts.bytes);
    progress.crossing_bytes += crossing;
    progress.bytes +=
        crossing + static_cast<double>(after.within_host.bytes - before.within_host.bytes);
    if (result.found_inf() || flagged_) ++progress.flags;
    judge(reinterpret_cast<std::byte*>(output_.data()) + edge(rank_) * size_of(input.dtype),
          input.dtype, progress.tally);
  }

  // This rank's slice starts at the next rank, and comes round to it. For a mean, each rank divides
  // its values first, as DDP does.
  void run_ring(DType dtype, Progress& progress) {
    output_.resize(slice_);
    const Buffer sum{output_.data(), slice_, dtype};
    for (std::size_t hop = 1; hop <= ranks_; ++hop) {
      const std::size_t from = (rank_ + hop) % ranks_;
      const Buffer term = rounded(std::span(terms_).subspan(from * slice_, slice_), dtype, input_);
      convert(term.times(static_cast<float>(factor())), hop == 1 ? sum : term);
      if (hop > 1) flagged_ |= reduce_local(std::array{sum, term}, sum).found_inf();
      if (flagged_) ++progress.flags;
    }
    judge(sum.data, dtype, progress.tally);
    const double bytes = 2.0 * static_cast<double>((ranks_ - 1) * values_.size() * size_of(dtype)) /
                         static_cast<double>(ranks_);
    progress.bytes += bytes;
    if (comm_.host(comm_.rank()) != comm_.host((comm_.rank() + 1) % comm_.size()))
      progress.crossing_bytes += bytes;
  }

  void record(const std::string& name, double amax) {
    const std::vector<Progress> all = gathered(std::span(progress_));
    for (std::size_t way = 0; way < progress_.size(); ++way) {
      const std::size_t cases = settings_.cases.size();
      Record& record = way < cases ? result_.settings[way] : result_.rings[way - cases];
      Record::Tensor tensor{name, {}, false};
      for (std::size_t rank = 0; rank < ranks_; ++rank) {
        const Progress& part = all[rank * progress_.size() + way];
        tensor.tally.add(part.tally);
        tensor.flagged = tensor.flagged || part.flags > 0;
        record.bytes += part.bytes;
        record.crossing_bytes += part.crossing_bytes;
      }
      record.add(tensor, amax, settings_.worst);
    }
  }

  const Communicator& comm_;
  const ReplaySettings& settings_;
  const Job* job_;
  std::size_t ranks_;
  std::size_t rank_;
  std::optional<GradientFile> file_;
  Replay result_;
  std::vector<Progress> progress_;  // For the settings, and then the rings.

  std::vector<double> values_;  // This rank's, of the current piece.
  std::size_t slice_ = 0;
  std::vector<double> terms_;
  std::vector<double> exact_;  // In units of the tensor's amax, so that no square overflows.
  double unit_ = 1;
  double scale_ = 1;
  bool flagged_ = false;
  std::vector<float> floats_;
  std::vector<float> input_;
  std::vector<float> output_;
};

}  // namespace

Replay replay(const Communicator& comm, const ReplaySettings& settings, const Job* job) {
  return Replayer(comm, settings, job).run();
}

}  // namespace mpx::bench
