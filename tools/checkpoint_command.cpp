#include "commands.hpp"

#include <algorithm>
#include <iostream>

#include "mpx/checkpoint_reader.hpp"

namespace mpx {
namespace {

constexpr const char* kUsage = R"(Reads a checkpoint of mpx in one process.

Usage: mpx-checkpoint inspect DIR                 List what it holds
       mpx-checkpoint verify DIR                  Check every byte
       mpx-checkpoint export DIR [FILE] [--fp32]  Write the weights as safetensors

  FILE     The file to write, which must not exist [model.safetensors]
  --fp32   Write the fp32 master weights instead of the weights in their own type
)";

// Returns what is wrong with the command line, or an empty string.
std::string fault_in(const std::vector<std::string>& words, bool masters) {
  if (words.empty()) return "a command is missing";
  const auto flag =
      std::ranges::find_if(words, [](const std::string& word) { return word.starts_with('-'); });
  if (flag != words.end()) return "there is no flag " + *flag;
  const bool exports = words[0] == "export";
  if (!exports && words[0] != "inspect" && words[0] != "verify")
    return "there is no command '" + words[0] + "'";
  if (words.size() < 2 || words[1].empty()) return "the checkpoint's directory is missing";
  if (words.size() > (exports ? 3 : 2)) return "unexpected argument '" + words.back() + "'";
  if (words.back().empty()) return "the file's name is empty";
  return masters && !exports ? "--fp32 is for export" : "";
}

void run(const std::vector<std::string>& words, bool masters) {
  CheckpointReader reader(words[1], masters);
  if (words[0] == "inspect") {
    std::cout << reader.summary();
  } else if (words[0] == "verify") {
    const std::size_t bytes = reader.verify();
    std::cout << "all " << bytes << " bytes are as they were saved\n";
  } else {
    const std::string file = words.size() > 2 ? words[2] : "model.safetensors";
    reader.export_to(file);
    std::cout << "wrote " << reader.weights().size() << " tensors to " << file << "\n";
  }
}

}  // namespace

int checkpoint_command(const std::vector<std::string>& arguments) {
  std::vector<std::string> words = arguments;
  if (std::erase(words, "--help") + std::erase(words, "-h") != 0) {
    std::cout << kUsage << std::flush;
    return 0;
  }
  const bool masters = std::erase(words, "--fp32") != 0;
  if (const std::string fault = fault_in(words, masters); !fault.empty()) {
    std::cerr << "mpx-checkpoint: " << fault << " (see --help)\n";
    return 2;
  }
  try {
    run(words, masters);
    return std::cout.flush() ? 0 : 1;
  } catch (const std::exception& error) {
    std::cerr << "mpx-checkpoint: " << error.what() << "\n";
    return 1;
  }
}

}  // namespace mpx
