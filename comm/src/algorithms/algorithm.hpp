// The interface of an algorithm. selector.cpp lists them, and chooses one for each call.
// tests/comm/example_algorithm_test.cpp has a whole one that is short.
#pragma once

#include "engine/call.hpp"
#include "engine/resources.hpp"

namespace mpx::detail {

// A time, as the bytes that a rank would send in it. What the handshake carries is free.
using Cost = std::size_t;

// NCCL cuts a longer message into parts that travel on their own.
inline constexpr std::size_t kUnsplitBytes = std::size_t{8} << 10;

// What the engine has left to do. Nothing, if each rank has summed or unpacked every element.
struct Outcome {
  // The rank's status has the flag of its own results alone, so the ranks must share theirs.
  bool flag_is_partial = false;
  // No peer sent this rank more than one short message, and its status was merged. On a device that
  // proves that the message was not stale, so the call needs no last exchange.
  bool is_confirmed = false;
};

// One object serves one kind of memory, call after call. It reaches data through a Payload alone,
// so the same code runs on the host and on a device.
class CollectiveAlgorithm {
 public:
  virtual ~CollectiveAlgorithm() = default;

  // Nothing if it does not take the call, which may be any collective, a barrier too, on any wire.
  // All ranks must answer alike, which the handshake checks. It may keep a plan for what follows,
  // which then serves every call that repeats this one at other addresses.
  virtual std::optional<Cost> cost(const Call& call) = 0;

  // Allocates what run() needs, such as room in its chunks. run() must not allocate, since it could
  // not report a failure to its peers.
  virtual void reserve(const Call& /*call*/) {}

  // Makes the handshake. An eager algorithm sends its data along, but writes no output yet.
  virtual Header start(const Call& /*call*/, Handshake& handshake, const Header& header) {
    return handshake.exchange(header);
  }

  // Whether run() does all of a device's call: it then writes the status to `resources.report`.
  [[nodiscard]] virtual bool reports() const { return false; }

  // Once all ranks have agreed on the call.
  virtual Outcome run(const Call& call) = 0;

  // At a device's set-up. NCCL connects two ranks at their first message, which a call cannot wait
  // for, so this sends one to each rank that run() reaches outside the teams.
  virtual void connect(Stream /*stream*/) {}
};

// Returns null if the algorithm has no use for this topology or this kind of memory.
using MakeAlgorithm = std::unique_ptr<CollectiveAlgorithm>(Resources& resources);

}  // namespace mpx::detail
