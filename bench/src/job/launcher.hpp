// What the launcher says in the environment. With the wrong MPI, each rank is a job of its own.
#pragma once

#include <initializer_list>
#include <string>

namespace mpx::bench {

class Launcher {
 public:
  // Construct it before MPI_Init, which may set such variables itself.
  Launcher();

  // Whether this process is the launcher's first or last rank, or there is no launcher.
  [[nodiscard]] bool is_first_or_last() const {
    return rank_.value == 0 || rank_.value == size_.value - 1;
  }
  // An error message if the launcher started more than `ranks` processes, and otherwise empty.
  [[nodiscard]] std::string missing_ranks(int ranks) const;

 private:
  struct Variable {
    const char* name = nullptr;
    long value = 0;
  };
  static Variable first_set(std::initializer_list<const char*> names);

  Variable rank_;
  Variable size_;
};

}  // namespace mpx::bench
