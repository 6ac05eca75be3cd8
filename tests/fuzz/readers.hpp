// The readers of stored data, behind libFuzzer's interface. An input's first byte says what the
// rest is: a manifest, a shard's header, a whole shard, a scaler's state, or a packed message.
// Checksums are made right again, so that the input reaches the code behind them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace mpx::test {

// Valid inputs of each kind.
const std::vector<std::string>& fuzz_seeds();

// Returns whether the input loaded. It throws if a reader fails in any way but with an Error, if a
// refused input has changed the state, or if what was loaded cannot step and be saved.
bool feed_readers(const std::string& input);

// Changes one value of the input's JSON, or if it has none, some of its bytes.
std::string mutated(const std::string& input, std::uint64_t seed);

}  // namespace mpx::test
