#include "single_copy.hpp"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <limits>
#include <system_error>

namespace mpx::detail {

SingleCopy::SingleCopy(Arena& arena, Opening& opening, Payload& payload)
    : arena_(arena),
      opening_(opening),
      payload_(payload),
      call_(payload.call()),
      directory_{.token = random_token()} {}

std::unique_ptr<SingleCopy> SingleCopy::connect(Control& control, Arena& arena, Opening& opening,
                                                Payload& payload, bool wanted,
                                                std::string& why_not) {
  // No rank may try a read unless all want to: a sandbox may punish the attempt.
  why_not = faults_by_rank(control.gather_text(wanted ? "" : "MPX_SINGLE_COPY is 0"));
  if (!why_not.empty()) return nullptr;

  auto self = std::make_unique<SingleCopy>(arena, opening, payload);
  self->peers_ = control.gather(Peer{getpid(), &self->directory_, self->directory_.token});
  std::string fault;
  for (int peer = 0; peer < arena.roster().size && fault.empty(); ++peer) {
    std::uint64_t token = 0;
    self->add(&token, self->peers_[peer].directory, sizeof(token));
    if (!self->flush(peer)) {
      fault = "process_vm_readv: " + std::generic_category().message(errno);
    } else if (token != self->peers_[peer].token) {
      fault = "the ranks are in different pid namespaces";
    }
  }
  why_not = faults_by_rank(control.gather_text(fault));
  return why_not.empty() ? std::move(self) : nullptr;
}

bool SingleCopy::suits(std::size_t least_bytes) const {
  if (call_.collective != Collective::allgather || call_.size == 1) return false;
  std::size_t bytes = 0;
  for (const Segment& segment : call_.segments) {
    if (segment.narrower != segment.out) return false;
    bytes += segment.count * width(segment.out);
  }
  return bytes > 0 && bytes >= least_bytes * call_.size * call_.segments.size();
}

std::uint64_t SingleCopy::run() {
  outputs_.clear();
  for (const Segment& segment : call_.segments) outputs_.push_back(segment.output);
  directory_.first_output = outputs_.front();
  directory_.outputs = outputs_.data();

  Cursor cursor;
  cursor.start(call_, Cut::slices, call_.rank, &Segment::out, &Segment::out);
  cursor.next(std::numeric_limits<std::size_t>::max(), own_);
  payload_.share(own_, nullptr, true);
  opening_.exchange({}, false);

  bool complete = true;
  for (int distance = 1; distance < call_.size && complete; ++distance) {
    complete = read_from((call_.rank + distance) % call_.size);
  }
  // A peer that timed out has returned, and its caller may have changed the bytes that were read.
  // It gave up before it returned, so reading the bytes first and the failure word second is safe.
  __sync_synchronize();
  arena_.check_nobody_gave_up();

  // No rank may return while another still reads its output.
  return opening_.exchange({.flags = (complete ? 0 : Header::kUnreadable) |
                                     (payload_.found_inf() ? Header::kFoundInf : 0)},
                           false);
}

bool SingleCopy::read_from(int owner) {
  Directory directory;
  add(&directory, peers_[owner].directory, sizeof(directory));
  // A different token means that the peer is gone, and something else has its pid or its memory.
  if (!flush(owner) || directory.token != peers_[owner].token) return false;
  peer_outputs_.assign(call_.segments.size(), directory.first_output);
  if (peer_outputs_.size() > 1) {
    add(peer_outputs_.data(), directory.outputs, peer_outputs_.size() * sizeof(std::byte*));
    if (!flush(owner)) return false;
  }
  for (std::size_t i = 0; i < call_.segments.size(); ++i) {
    const Segment& segment = call_.segments[i];
    const Range slice = call_.owned(segment, Cut::slices, owner);
    if (slice.size() == 0) continue;
    const std::size_t offset = slice.begin * width(segment.out);
    add(segment.output + offset, peer_outputs_[i] + offset, slice.size() * width(segment.out));
  }
  return flush(owner);
}

void SingleCopy::add(void* to, const void* from, std::size_t bytes) {
  local_.push_back({to, bytes});
  remote_.push_back({const_cast<void*>(from), bytes});
}

// One system call takes at most IOV_MAX ranges and 2 GiB.
bool SingleCopy::flush(int owner) {
  std::size_t next = 0;
  while (next < local_.size()) {
    const std::size_t ranges = std::min<std::size_t>(local_.size() - next, IOV_MAX);
    const ssize_t result = process_vm_readv(static_cast<pid_t>(peers_[owner].pid), &local_[next],
                                            ranges, &remote_[next], ranges, 0);
    if (result <= 0) break;
    for (auto done = static_cast<std::size_t>(result); done > 0;) {
      const std::size_t bytes = std::min(done, local_[next].iov_len);
      for (iovec* range : {&local_[next], &remote_[next]}) {
        *range = {static_cast<std::byte*>(range->iov_base) + bytes, range->iov_len - bytes};
      }
      done -= bytes;
      if (local_[next].iov_len == 0) ++next;
    }
  }
  const bool complete = next == local_.size();
  local_.clear();
  remote_.clear();
  return complete;
}

}  // namespace mpx::detail
