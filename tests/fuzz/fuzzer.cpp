// libFuzzer's entry points. The first argument is the corpus, which gets the seeds.
#include <algorithm>

#include "fuzz/readers.hpp"
#include "support/folder.hpp"

// NOLINTBEGIN(readability-identifier-naming, readability-non-const-parameter): libFuzzer fixes
// these.
extern "C" {

std::size_t LLVMFuzzerMutate(std::uint8_t* data, std::size_t size, std::size_t most);

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  if (*argc < 2 || !std::filesystem::is_directory((*argv)[1])) return 0;
  int number = 0;
  for (const std::string& seed : mpx::test::fuzz_seeds())
    mpx::test::write_file(std::filesystem::path((*argv)[1]) / std::to_string(number++), seed);
  return 0;
}

std::size_t LLVMFuzzerCustomMutator(std::uint8_t* data, std::size_t size, std::size_t most,
                                    unsigned seed) {
  if (seed % 2 == 0) return LLVMFuzzerMutate(data, size, most);
  const std::string input = mpx::test::mutated({data, data + size}, seed).substr(0, most);
  std::copy(input.begin(), input.end(), data);
  return input.size();
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  mpx::test::feed_readers({data, data + size});
  return 0;
}
}
// NOLINTEND(readability-identifier-naming, readability-non-const-parameter)
