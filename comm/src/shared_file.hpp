#pragma once

#include <cstddef>
#include <cstdint>

namespace mpx::detail {

// Memory that processes share through a file with no name, so that nothing is left behind however
// they end. Failures throw an Error with the code `system`.
class SharedFile {
 public:
  // How another process on the host finds the file, while its maker keeps it open.
  struct Address {
    std::int32_t pid = 0;
    std::int32_t descriptor = -1;
    std::uint64_t token = 0;
  };

  SharedFile() = default;
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  Address create(std::size_t bytes);
  void open(const Address& address);

  // Gives a range its pages now, so that using it cannot fault later. They are near this thread.
  void reserve(std::size_t offset, std::size_t bytes) const;
  std::byte* map(std::size_t bytes);

  // The mapping stays.
  void close();

 private:
  int descriptor_ = -1;
  std::byte* data_ = nullptr;
  std::size_t bytes_ = 0;
};

}  // namespace mpx::detail
