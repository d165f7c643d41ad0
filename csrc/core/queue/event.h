// Timelines that the host and any device's queue can signal and wait for.
#pragma once

#include <mutex>
#include <vector>

#include "core/base/error.h"
#include "core/base/notifier.h"

namespace ferrule {

// Thread-safe. The value starts at 0 and only rises. A failure is final: the value stays where it
// is, and every wait for a higher value gets the error.
class Event {
 public:
  struct Status {
    bool reached;
    Failure failure;
    bool settled() const { return reached || failure; }
  };

  explicit Event(std::string name) : name_(std::move(name)) {}

  const std::string& name() const { return name_; }
  uint64_t value() const;
  void signal(uint64_t value);
  void fail(Failure failure);
  // Whether the event has reached `value` or has failed. If neither, `notifier` is notified once,
  // at the event's next change.
  Status poll(uint64_t value, const std::shared_ptr<Notifier>& notifier);

 private:
  void notify_all();  // needs `mutex_` held

  const std::string name_;
  mutable std::mutex mutex_;
  uint64_t value_ = 0;
  Failure failure_;
  std::vector<std::shared_ptr<Notifier>> notifiers_;
};

using EventRef = std::shared_ptr<Event>;

}  // namespace ferrule
