// A communicator's last calls, and how the latest of them is going.
//
// Calls in a row that are alike share one record, so such a call costs a comparison and a store. A
// dump takes every communicator of the process, since a rank that is missed in one is often waiting
// in another.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>

#include "diagnostics/dump.hpp"
#include "engine/call.hpp"
#include "topology/group.hpp"

namespace mpx::detail {

struct CallId {
  Collective collective = Collective::barrier;
  std::uint64_t number = 0;  // 0 is the set-up.
};

class History {
 public:
  // Without a directory, it dumps nothing by itself.
  History(const Group& group, std::string directory);
  History(const History&) = delete;
  History& operator=(const History&) = delete;
  ~History();

  // At the end of set-up. `id` is the same on all ranks, and not 0.
  void start(std::uint64_t id);

  // These four are for the thread that is in a call.
  void note_call(std::uint64_t number, const Call& call) {
    if (call.arguments != arguments_) add(number, call.collective, &call);
    latest_.store(number, std::memory_order_release);
  }
  void note_refusal(std::uint64_t number, Collective collective) {
    add(number, collective, nullptr);
  }
  void note_return() {
    if (host_waits_) [[unlikely]]
      end_wait(Memory::host);
  }
  [[nodiscard]] CallId latest() const { return {collective_, latest_}; }

  // Any thread may call the rest. A wait on a device is the watchdog's to end.
  void note_wait(Memory where, std::uint64_t call, std::span<const int> late,
                 std::chrono::duration<double> waited);
  void end_wait(Memory where) noexcept;
  // These two dump, if there is a directory, and return what to add to a message if that fails.
  std::string note_error(const Error& error) noexcept;
  [[nodiscard]] std::string dump() const noexcept;

  // "allreduce #12", or "allgather #13 (ShardedAdamW::step)"
  [[nodiscard]] std::string name(const CallId& call) const;

  static void dump_all(const std::filesystem::path& directory);

 private:
  static constexpr std::size_t kRecords = 128;  // One of them is being written.

  template <template <class> class Field>
  struct Fields {
    Field<std::uint64_t> first;
    Field<std::uint64_t> arguments;  // 0 for a refusal.
    Field<std::size_t> elements;
    Field<const char*> operation;
    Field<std::uint32_t> buffers;
    Field<std::uint8_t> operation_size;
    Field<Collective> collective;
    Field<DType> dtype;  // Of the first input.
    Field<Op> op;
  };
  struct Record : Fields<std::type_identity_t> {
    [[nodiscard]] std::string_view operation_name() const { return {operation, operation_size}; }
    [[nodiscard]] std::string text() const;
  };

  void add(std::uint64_t number, Collective collective, const Call* call);
  // Oldest first.
  [[nodiscard]] std::vector<Record> records() const;
  [[nodiscard]] std::optional<Dump> snapshot() const;

  // These two are of the latest record.
  std::uint64_t arguments_ = 0;
  Collective collective_ = Collective::barrier;
  bool host_waits_ = false;
  std::atomic<std::uint64_t> latest_ = 0;
  std::atomic<std::size_t> added_ = 0;
  const Group& group_;
  std::string directory_;
  std::int64_t pid_;

  mutable std::mutex mutex_;  // For these three.
  std::uint64_t id_ = 0;
  std::array<std::optional<Dump::Wait>, 2> waits_;  // By Memory.
  std::string error_;

  // It takes no lock, and a reader drops the records that may have been overwritten meanwhile.
  std::array<Fields<std::atomic>, kRecords> ring_ = {};
};

}  // namespace mpx::detail
