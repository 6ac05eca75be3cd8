// What the commands' flags are made of.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cli/cli.hpp"
#include "data/values.hpp"
#include "mpx/mpx.hpp"

namespace mpx::bench {

using Text = const std::string&;

inline constexpr std::uint64_t kMostIterations = 100'000'000;

// The flags of one command.
class Flags {
 public:
  virtual ~Flags() = default;

  // With a value. As in nccl-tests, a flag that is repeated keeps its last.
  virtual void add(Text names, Text kind, Text help, std::function<void(Text)> take) = 0;
  // Without one. A name that starts with `!` turns it off.
  virtual void add_switch(Text names, Text help, std::function<void(bool)> take) = 0;
  // The arguments that are not flags.
  virtual void add_words(Text name, Text help, std::vector<std::string>& words) = 0;
  virtual void exclude(Text flag, const std::vector<std::string>& others) = 0;
};

// Each of these adds a command's flags. Once they are read, what it returns gives the command.
using Finisher = std::function<Command()>;
Finisher add_sweep_flags(Flags& app, int ranks);
Finisher add_check_flags(Flags& app, int ranks);
Finisher add_step_flags(Flags& app, int ranks);
Finisher add_replay_flags(Flags& app, int ranks);

// The values in a list with commas between them. `all` stands for `every`.
template <class Value, class Parse>
std::vector<Value> parse_list(Text text, const std::vector<Value>& every, const Parse& parse) {
  if (is_word(text, "all") && !every.empty()) return every;
  std::vector<Value> values;
  for (std::size_t begin = 0, end = 0; end != std::string::npos; begin = end + 1) {
    end = text.find(',', begin);
    const Value value = parse(text.substr(begin, end - begin));
    if (std::find(values.begin(), values.end(), value) == values.end()) values.push_back(value);
  }
  return values;
}

std::vector<DType> every_dtype();
std::vector<DType> every_float();
std::vector<DType> parse_accumulators(Text text, DType input);

// Why the library would refuse these types, this op and this wire, or nothing.
std::string refusal(const Series& series,
                    oracle::Collective collective = oracle::Collective::allreduce);

void add_whole(Flags& app, Text names, Text help, int& field, int least, std::uint64_t most);
void add_timeout_flag(Flags& app, CommOptions& comm);
void add_floor_flags(Flags& app, Floors& floors);
void add_device_flag(Flags& app, CommOptions& comm);
void add_schedule_flags(Flags& app, Schedule& schedule);
void add_algorithm_flag(Flags& app, CommOptions& comm);
void add_wire_flag(Flags& app, std::vector<Wire>& wires, Text usual);

}  // namespace mpx::bench
