#pragma once

#include <functional>
#include <string>

namespace mpx::test {

// Runs before each call by which the library on this thread reads, creates, writes, syncs, renames
// or removes a file. It gets the call's name and the file's, and returns an errno to fail the call
// with, or 0. Writes are cut into pieces, so that a fault can come in the middle of a file.
//
// It works in programs that link the library's objects with the target disk_hook.
using DiskHook = std::function<int(const std::string& call, const std::string& file)>;
DiskHook& disk_hook();

}  // namespace mpx::test
