#include "core/queue/printouts.h"

#include "core/queue/fault.h"

namespace ferrule {
namespace {

// How long the background thread leaves a printout to the threads that wait. They are the better
// writers: a notebook, for one, sends text to the cell of the thread that writes it.
constexpr auto kLeaveToWaiters = std::chrono::milliseconds(10);
constexpr auto kStuckAfter = std::chrono::seconds(10);

const PrintFormat* find_format(const Batch& batch, Word header) {
  const Pipeline* pipeline = find_pipeline(batch, uint32_t(header >> 32));
  const uint32_t number = uint32_t(header);
  if (!pipeline || number >= pipeline->signature.formats.size()) return nullptr;
  return &pipeline->signature.formats[number];
}

}  // namespace

PrintQuota::Ticket PrintQuota::take() {
  const auto give_back = [taken = taken_, notifier = notifier_](void*) {
    --*taken;
    notifier->notify();
  };
  ++*taken_;
  return {taken_.get(), give_back};
}

Printout::Printout(Report::Prints prints, const Batch& batch, PrintQuota::Ticket held)
    : records(std::move(prints.words)), dropped(prints.dropped), ticket(std::move(held)) {
  // The words may go on past the last record, which is the last to start below the capacity.
  const size_t last_start = std::min<size_t>(records.size(), PrintLog::kCapacity);
  size_t end = 0;
  while (end < last_start) {
    auto known = formats.find(records[end]);
    if (known == formats.end()) {
      const PrintFormat* format = find_format(batch, records[end]);
      if (!format) break;
      known = formats.emplace(records[end], *format).first;
    }
    const size_t next = end + 1 + known->second.dtypes.size();
    if (next > records.size()) break;
    end = next;
  }
  overwritten = end < last_start;
  records.resize(end);
}

// Never destroyed: the core's threads may outlive the program's statics.
Printouts& Printouts::of_process() {
  static Printouts& instance = *new Printouts;
  return instance;
}

uint64_t Printouts::add(Printout printout) {
  const std::lock_guard lock(mutex_);
  list_.push_back(std::move(printout));
  changed_.notify();
  return ++added_;
}

uint64_t Printouts::await_unclaimed() {
  while (true) {
    const uint64_t seen = changed_.count();
    std::unique_lock lock(mutex_);
    const uint64_t added = added_;
    const bool any = !list_.empty();
    lock.unlock();
    if (any) {
      std::this_thread::sleep_for(kLeaveToWaiters);
      return added;
    }
    changed_.wait(seen, std::chrono::hours(24));
  }
}

// Whether the caller is the writer, or a signal handler that interrupted it, waiting for work. No
// more can be written until that wait ends, so the list then gives up its tickets.
bool Printouts::is_reentered_locked() {
  if (writing_thread_ != std::this_thread::get_id()) return false;
  for (Printout& printout : list_) printout.ticket = nullptr;
  return true;
}

bool Printouts::write_oldest_if_free() {
  std::unique_lock lock(mutex_);
  if (is_reentered_locked() || writing_thread_ != std::thread::id() || list_.empty()) return false;
  write_oldest(lock);
  return true;
}

void Printouts::write_until(uint64_t count, Waiter& waiter) {
  std::unique_lock lock(mutex_);
  if (is_reentered_locked()) return;
  count = std::min(count, added_);
  while (written_ < count) {
    if (writing_thread_ == std::thread::id()) {
      write_oldest(lock);
      continue;
    }
    if (Waiter::Clock::now() - writing_since_ >= kStuckAfter) return;
    const uint64_t seen = changed_.count();
    lock.unlock();
    if (!waiter.sleep([&](auto longest) { changed_.wait(seen, longest); })) return;
    lock.lock();
  }
}

void Printouts::write_oldest(std::unique_lock<std::mutex>& lock) {
  const Printout printout = std::move(list_.front());
  list_.pop_front();
  writing_thread_ = std::this_thread::get_id();
  writing_since_ = Waiter::Clock::now();
  const auto end_turn = [&] {
    lock.lock();
    writing_thread_ = {};
    ++written_;
    changed_.notify();
  };
  lock.unlock();
  try {
    if (writer_) writer_(printout);
  } catch (...) {
    end_turn();
    throw;
  }
  end_turn();
}

}  // namespace ferrule
