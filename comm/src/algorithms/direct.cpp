#include "algorithms/direct.hpp"

#include <algorithm>

namespace mpx::detail {
namespace {

// A partial sum is at most four times as wide as an input.
constexpr int kAlwaysWorthSumming = 4;

}  // namespace

Direct::Direct(Payload& payload, const Topology& topology, const Routes& routes)
    : payload_(payload),
      call_(payload.call()),
      topology_(topology),
      channel_(routes.partners),
      message_bytes_(routes.message_bytes),
      relay_(routes.relay),
      index_(topology.index_of_peer(topology.rank())),
      rounds_(call_, topology.hierarchical() ? 5 : 3),
      subtrees_{topology.subtrees(2), topology.subtrees(3), topology.subtrees(kAlwaysWorthSumming)},
      outgoing_(topology.remote_peers().size()),
      incoming_(topology.remote_peers().size()),
      results_(topology.owners_of().size()) {
  own_terms_.reserve(call_.size);
  contributions_.reserve(call_.size);
  if (routes.neighbours != nullptr) neighbours_.emplace(payload, topology, *routes.neighbours);
  for (int host = 0; host < topology.hosts(); ++host)
    hosts_.push_back({.host = host, .ranks = static_cast<int>(topology.ranks_on(host).size())});
}

std::size_t Direct::most_terms_of_a_host(const Topology& topology) {
  std::vector<std::size_t> counts(topology.hosts());
  for (const Subtree& term : topology.subtrees(kAlwaysWorthSumming)) ++counts[term.host];
  return *std::max_element(counts.begin(), counts.end());
}

void Direct::run() {
  reduce_phase_ = call_.reduces() || (relay_ && call_.collective == Collective::broadcast);
  gather_phase_ = call_.collective != Collective::reduce_scatter && call_.size > 1;
  summed_form_ = call_.lossy() ? &Segment::coded : &Segment::partial;
  result_form_ = call_.lossy()   ? &Segment::coded
                 : reduce_phase_ ? &Segment::out
                                 : &Segment::narrower;
  const bool hierarchical = topology_.hierarchical();
  const Form sent = call_.lossy() && !hierarchical ? summed_form_ : &Segment::in;
  const Form first = reduce_phase_ ? sent : result_form_;
  rounds_.start(reduce_phase_ ? call_.reduction_cut() : Cut::slices,
                {first, hierarchical && call_.reduces() ? summed_form_ : first,
                 gather_phase_ ? result_form_ : first});
  if (reduce_phase_) choose_terms();
  const auto same_width = [](const Segment& s) { return width(s.in) == width(s.out); };
  channel_.begin(call_.collective == Collective::allreduce && gather_phase_ && !call_.lossy() &&
                     std::all_of(call_.segments.begin(), call_.segments.end(), same_width),
                 call_.stream);
  if (neighbours_) neighbours_->begin();

  // Each stage is a round behind the one before it, alike on all ranks.
  const std::size_t contribute_lag = reduce_phase_ && hierarchical ? 1 : 0;
  const std::size_t produce_lag = contribute_lag + (reduce_phase_ ? 1 : 0);
  const std::size_t collect_lag = produce_lag + 1;
  const std::size_t last_lag = collect_lag + (hierarchical ? 1 : 0);
  for (std::size_t step = 0; step < rounds_.planned() + last_lag; ++step) {
    if (step == rounds_.planned()) rounds_.plan(message_bytes_);
    const auto due = [&](std::size_t lag) { return step >= lag && step - lag < rounds_.planned(); };
    if (reduce_phase_ && neighbours_ && due(0))
      neighbours_->send_inputs(step, rounds_.chunks(step));
    if (reduce_phase_ && due(contribute_lag)) contribute(step - contribute_lag);
    if (due(produce_lag)) produce(step - produce_lag);
    if (gather_phase_ && due(collect_lag)) collect(step - collect_lag);
    if (gather_phase_ && neighbours_ && due(last_lag))
      neighbours_->take_results(step - last_lag, rounds_.chunks(step - last_lag), result_form_);
  }
}

void Direct::share_status() {
  if (neighbours_) neighbours_->share_status();
  payload_.share_status(channel_, index_, outgoing_);
}

// A subtree travels as its sum unless its inputs are shorter. So no layout sends more between hosts
// than a flat exchange would.
void Direct::choose_terms() {
  if (!call_.reduces()) {
    root_ = {topology_.host_of(call_.root), topology_.local_rank_of(call_.root)};
    terms_ = {&root_, 1};
  } else if (call_.lossy() || !topology_.hierarchical()) {
    terms_ = hosts_;
  } else {
    std::size_t inputs = 0;
    std::size_t sums = 0;
    for (const Segment& segment : call_.segments) {
      inputs += segment.count * width(segment.in);
      sums += segment.count * width(segment.partial);
    }
    terms_ = subtrees_[sums <= 2 * inputs ? 0 : sums <= 3 * inputs ? 1 : 2];
  }
  own_terms_.clear();
  contributions_.clear();
  for (const Subtree& term : terms_) {
    if (term.host == topology_.host()) own_terms_.push_back(term);
    contributions_.push_back({.form = form_of(term), .level = term.level});
  }
}

void Direct::contribute(std::size_t round) {
  const std::span<const Chunk> chunks = rounds_.chunks(round);
  std::fill(outgoing_.begin(), outgoing_.end(), 0);
  for (const int owner : topology_.owners_of()) {
    const Chunk& chunk = chunks[owner];
    if (chunk.empty() || own_terms_.empty() || (owner == call_.rank && reads_own_input())) continue;
    const Contribution alone;
    const int partner = topology_.index_of_peer(owner);
    const auto inputs = neighbours_ ? neighbours_->next_inputs(round, chunk) : std::span(&alone, 1);
    outgoing_[partner] =
        write_terms(chunk, owner, inputs, channel_.take(Phase::reduce, round, partner));
  }
  if (neighbours_) neighbours_->release_inputs(round);

  std::fill(incoming_.begin(), incoming_.end(), 0);
  const std::size_t input_bytes = message_span(chunks[call_.rank], &Segment::in);
  const std::size_t sum_bytes = message_span(chunks[call_.rank], summed_form_);
  for (const Subtree& term : terms_)
    incoming_[partner_on(term.host)] += form_of(term) == summed_form_ ? sum_bytes : input_bytes;
  channel_.publish(Phase::reduce, round, outgoing_, incoming_);
}

// Returns their length.
std::size_t Direct::write_terms(const Chunk& chunk, int owner, std::span<const Contribution> inputs,
                                std::byte* slot) {
  std::size_t used = 0;
  for (const Subtree& term : own_terms_) {
    const std::span<const Contribution> parts = inputs.subspan(term.first, term.ranks);
    if (form_of(term) == summed_form_) {
      payload_.sum_for(owner, chunk, parts, slot + used);
    } else if (parts[0].message != nullptr) {
      payload_.copy(slot + used, parts[0].message, message_bytes(chunk, &Segment::in));
    } else {
      payload_.pack(chunk, slot + used);
    }
    used += message_span(chunk, form_of(term));
  }
  return used;
}

void Direct::produce(std::size_t round) {
  const std::span<const Chunk> chunks = rounds_.chunks(round);
  const Chunk& own = chunks[call_.rank];
  if (!own.empty()) {
    if (reduce_phase_) read_terms(round, own);
    std::byte* result = gather_phase_ ? channel_.take(Phase::gather, round, index_) : nullptr;
    if (reduce_phase_) {
      payload_.reduce(own, contributions_, result);
    } else {
      payload_.share(own, result, true);
    }
  }
  if (reduce_phase_) channel_.release(Phase::reduce, round);
  if (!gather_phase_) return;

  std::fill(outgoing_.begin(), outgoing_.end(), 0);
  std::fill(incoming_.begin(), incoming_.end(), 0);
  for (const int owner : topology_.owners_of())
    incoming_[topology_.index_of_peer(owner)] = message_bytes(chunks[owner], result_form_);
  for (int host = 0; host < topology_.hosts(); ++host)
    outgoing_[partner_on(host)] = incoming_[index_];
  channel_.publish(Phase::gather, round, outgoing_, incoming_);
}

void Direct::read_terms(std::size_t round, const Chunk& own) {
  const std::size_t input_bytes = message_span(own, &Segment::in);
  const std::size_t sum_bytes = message_span(own, summed_form_);
  std::fill(incoming_.begin(), incoming_.end(), 0);  // How far each slot has been read.
  for (std::size_t i = 0; i < terms_.size(); ++i) {
    const int partner = partner_on(terms_[i].host);
    if (partner == index_ && reads_own_input()) continue;
    contributions_[i].message = channel_.view(Phase::reduce, round, partner) + incoming_[partner];
    incoming_[partner] += contributions_[i].form == summed_form_ ? sum_bytes : input_bytes;
  }
}

void Direct::collect(std::size_t round) {
  const std::span<const Chunk> chunks = rounds_.chunks(round);
  const std::span<const int> duties = topology_.owners_of();
  const auto view = [&](int owner) {
    return chunks[owner].empty()
               ? nullptr
               : channel_.view(Phase::gather, round, topology_.index_of_peer(owner));
  };
  if (neighbours_) {
    std::transform(duties.begin(), duties.end(), results_.begin(), view);
    neighbours_->send_results(round, chunks, results_, result_form_);
  }
  // In shared memory, the ranks start with different owners.
  for (std::size_t turn = 0; turn < duties.size(); ++turn) {
    const int owner = duties[(call_.rank + turn) % duties.size()];
    if (owner != call_.rank) payload_.unpack(chunks[owner], view(owner), result_form_);
  }
  channel_.release(Phase::gather, round);
}

}  // namespace mpx::detail
