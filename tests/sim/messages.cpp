#include "sim/messages.hpp"

#include <algorithm>
#include <cstring>
#include <filesystem>
#include <fstream>

#include "sim/fault.hpp"

namespace mpx::sim {

struct End {
  std::shared_ptr<Member> member;
  Transfer transfer;
  Mark start;  // Of its group.
};

struct Message {
  Channel* channel = nullptr;
  std::string file;
  std::optional<End> send;
  std::optional<End> receive;
  bool moved = false;
};

namespace {

constexpr std::size_t kRemembered = 4096;

bool is_cut_off(const Member& member) {
  return machine().devices[member.device].network_error != 0;
}

bool move_by_file(const Message& message) {
  const Transfer& transfer = (message.send ? message.send : message.receive)->transfer;
  const auto size = static_cast<std::streamsize>(transfer.bytes);
  if (transfer.sending) {
    std::ofstream(message.file + ".part").write(reinterpret_cast<char*>(transfer.reach()), size);
    std::filesystem::rename(message.file + ".part", message.file);
    return true;
  }
  if (!std::filesystem::exists(message.file)) return false;
  if (std::filesystem::file_size(message.file) != transfer.bytes)
    fault("a send and its receive differ in size");
  std::ifstream(message.file).read(reinterpret_cast<char*>(transfer.reach()), size);
  return std::filesystem::remove(message.file);
}

// For the end whose group is at the front.
bool try_to_move(Message& message, bool sending) {
  if (!message.file.empty()) return move_by_file(message);
  if (!message.send || !message.receive) return false;
  const End& other = sending ? *message.receive : *message.send;
  const std::size_t bytes = other.transfer.bytes;
  std::vector<std::byte>& last = message.channel->last;
  // An aborted kernel skips its copies, but still signals them. The peer then reads old bytes.
  if (other.member->aborted) {
    if (!sending)
      std::copy_n(last.begin(), std::min(bytes, last.size()), message.receive->transfer.reach());
    return true;
  }
  if (is_cut_off(*other.member) || !other.start.advance()) return false;
  if (message.moved) return true;
  const std::byte* const data = message.send->transfer.reach();
  std::memcpy(message.receive->transfer.reach(), data, bytes);
  last.assign(data, data + std::min(bytes, kRemembered));
  return true;
}

std::shared_ptr<Message> match(const End& end) {
  const bool sending = end.transfer.sending;
  const int from = sending ? end.member->rank : end.transfer.peer;
  const int to = sending ? end.transfer.peer : end.member->rank;
  Channel& channel = end.member->clique->channels[{from, to}];
  auto message = std::make_shared<Message>();
  if (const char* folder = folder_between_processes()) {
    message->file = std::string(folder) + "/" + end.member->clique->name + "-" +
                    std::to_string(from) + "-" + std::to_string(to) + "-" +
                    std::to_string(sending ? channel.sent++ : channel.received++);
  } else if (channel.unmatched.empty() || channel.unmatched.front()->send.has_value() == sending) {
    channel.unmatched.push_back(message);
  } else {
    message = channel.unmatched.front();
    channel.unmatched.pop_front();
    if ((sending ? message->receive : message->send)->transfer.bytes != end.transfer.bytes)
      fault("a send and its receive differ in size");
  }
  message->channel = &channel;
  (sending ? message->send : message->receive) = end;
  return message;
}

}  // namespace

const char* folder_between_processes() {
  static const char* const folder = std::getenv("MPX_SIM_FOLDER");
  return folder;
}

void enqueue_group(Queue& queue, const std::shared_ptr<Member>& member,
                   const std::vector<Transfer>& transfers, const std::function<void()>& then) {
  Device& device = machine().devices[member->device];
  if (device.groups_before_gate-- == 0) queue.add([held = device.gate] { return held.expired(); });
  queue.wait_for(member->last_group);  // A communicator's groups run one at a time.
  std::vector<std::pair<std::shared_ptr<Message>, bool>> open;
  open.reserve(transfers.size());
  for (const Transfer& transfer : transfers) {
    open.emplace_back(match({member, transfer, queue.end()}), transfer.sending);
    device.counts.nccl_peers |= std::uint64_t{1} << transfer.peer % 64;
  }

  member->last_group = queue.add([member, then, open = std::move(open)]() mutable {
    if (member->aborted) {
      for (const auto& [message, sending] : open) {
        if (!sending && !message->moved)
          std::memset(message->receive->transfer.reach(), 0xEE, message->receive->transfer.bytes);
      }
      return true;
    }
    if (is_cut_off(*member)) return false;
    std::erase_if(open, [](const auto& entry) {
      Message& message = *entry.first;
      return message.moved || (try_to_move(message, entry.second) && (message.moved = true));
    });
    if (open.empty() && then) then();
    return open.empty();
  });
  device.groups.push_back(member->last_group);
  machine().changed.notify_all();
}

}  // namespace mpx::sim
