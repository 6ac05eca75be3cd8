#include "text.hpp"

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <set>
#include <stdexcept>

namespace train {
namespace {

namespace fs = std::filesystem;

// No sample crosses the edge of a page, so no held-out symbol is ever trained on.
constexpr std::size_t kPage = 256;
constexpr std::size_t kSamplesPerPage = kPage - kContext;
constexpr std::size_t kMostHeldOutPages = 100;

std::set<fs::path> files_at(const fs::path& path) {
  if (!fs::is_directory(path)) return {path};
  std::set<fs::path> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(path)) {
    if (entry.is_regular_file()) files.insert(fs::canonical(entry));
  }
  return files;
}

}  // namespace

Text::Text(const std::vector<std::string>& paths) {
  for (const std::string& path : paths) {
    for (const fs::path& file : files_at(path)) {
      std::ifstream stream(file, std::ios::binary);
      if (!stream)
        throw std::runtime_error("cannot read " + file.string() + "; name a text file to train on");
      symbols_.insert(symbols_.end(), std::istreambuf_iterator<char>(stream), {});
    }
  }
  if (size() < 10 * kPage) {
    throw std::runtime_error("the text has " + std::to_string(size()) + " bytes, but needs " +
                             std::to_string(10 * kPage));
  }
  std::array<bool, 256> occurs = {};
  for (const std::uint8_t byte : symbols_) occurs[byte] = true;
  std::array<std::uint8_t, 256> symbol_of = {};
  for (std::size_t byte = 0; byte < occurs.size(); ++byte) {
    if (occurs[byte]) symbol_of[byte] = static_cast<std::uint8_t>(vocabulary_++);
  }
  for (std::uint8_t& byte : symbols_) byte = symbol_of[byte];
}

Sample Text::sample(std::size_t page, std::size_t offset) const {
  Sample sample{};
  std::copy_n(&symbols_[page * kPage + offset], sample.size(), sample.begin());
  return sample;
}

std::vector<Sample> Text::batch(std::uint64_t seed, int step, int size, int rank, int ranks) const {
  std::seed_seq seeds{seed, seed >> 32, static_cast<std::uint64_t>(step)};
  std::mt19937_64 random(seeds);
  const std::size_t pages = this->size() / kPage;
  std::vector<Sample> samples;
  for (int i = 0; i < size; ++i) {
    const std::size_t page = random() % (pages - pages / 10);
    const std::size_t offset = random() % kSamplesPerPage;
    if (i % ranks == rank) samples.push_back(sample(page + page / 9, offset));
  }
  return samples;
}

std::vector<Sample> Text::held_out(int rank, int ranks) const {
  const std::size_t available = size() / kPage / 10;
  const std::size_t pages = std::min(available, kMostHeldOutPages);
  std::vector<Sample> samples;
  for (std::size_t i = rank; i < pages * kSamplesPerPage; i += ranks) {
    samples.push_back(
        sample(i / kSamplesPerPage * available / pages * 10 + 9, i % kSamplesPerPage));
  }
  return samples;
}

}  // namespace train
