// The simulated GPU behind a queue. Its thread lets commits accumulate, and then runs their
// commands in a random order that the barriers allow. A second thread delivers the commits'
// feedback.
#pragma once

#include <chrono>
#include <condition_variable>
#include <deque>
#include <map>
#include <thread>

#include "commands.h"

namespace sim {

struct Event {
  void signal(uint64_t to);
  bool wait(uint64_t until, std::chrono::milliseconds timeout);

  std::mutex mutex;
  std::condition_variable raised;
  std::atomic<uint64_t> value = 0;
};

struct Outcome {
  NSInteger code = 0;  // 0 on success
  std::string description;
  // In seconds. A commit begins when the GPU takes it up, which may be before earlier ones end.
  double began = 0, ended = 0;

  NSError* error() const { return code ? make_error(code, description) : nil; }
};

struct Commit {
  std::vector<std::shared_ptr<Recording>> recordings;
  std::function<void(const Outcome&)> report;  // called in an autorelease pool
  Outcome outcome;
};

struct Signal {
  std::shared_ptr<Event> event;
  uint64_t value;
};

struct Wait : Signal {};

using Operation = std::variant<Commit, Signal, Wait>;

class Gpu {
 public:
  Gpu();
  // Delivers the feedback that is still due.
  ~Gpu();

  // A commit's resources count as in flight from now until its last command has run.
  void enqueue(Operation operation);

 private:
  using Clock = std::chrono::steady_clock;

  void work();
  void run(std::deque<Operation>& window);
  void retire(Commit& commit);
  void deliver_feedback();

  Random random_;
  bool failed_ = false;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Operation> pending_;
  std::multimap<Clock::time_point, std::function<void()>> feedback_;  // by when it is due
  size_t unfinished_ = 0;  // commits that have not finished running
  bool closing_ = false;
  std::thread worker_, reporter_;
};

}  // namespace sim
