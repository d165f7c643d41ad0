#include "cuda/capture.h"

#include "cuda/encoder.h"
#include "cuda/worker.h"

namespace ferrule::cuda {
namespace {

using GraphOwner = std::shared_ptr<const void>;

// Drops what destroyed graphs kept alive. The driver's callback cannot, since it must make no
// driver call. It is never destroyed, since a graph may outlive the program's statics.
Worker& graph_releaser() {
  static Worker& worker = *new Worker("ferrule-graphs");
  return worker;
}

// Keeps `owner` until the graph that `stream` is capturing, and all its instances, are gone.
void attach_to_capture(Stream stream, GraphOwner owner) {
  constexpr char kDoing[] = "joining a graph capture";
  CaptureStatus status;
  GraphHandle graph;
  check(cu.StreamGetCaptureInfo(stream, &status, nullptr, &graph, nullptr, nullptr, nullptr),
        kDoing, Errc::State);
  graph_releaser();  // starting the thread may throw, which the callback must not
  const auto release = [](void* kept) {
    graph_releaser().post([kept] { delete static_cast<GraphOwner*>(kept); });
  };
  auto kept = std::make_unique<GraphOwner>(std::move(owner));
  UserObject object;
  check(cu.UserObjectCreate(&object, kept.get(), release, 1, kNoDestructorSync), kDoing,
        Errc::State);
  kept.release();
  const Status retained = cu.GraphRetainUserObject(graph, object, 1, 0);
  print_failure(cu.UserObjectRelease(object, 1), kDoing);
  check(retained, kDoing, Errc::State);
}

}  // namespace

void Capturer::capture(const Submission& submission, std::shared_ptr<const void> owner) {
  std::unique_lock lock(mutex_);
  if (!log_) target_.fault_log = log_.emplace(setup_).address();
  lock.unlock();
  const Stream stream = reinterpret_cast<Stream>(submission.stream);
  attach_to_capture(stream, std::move(owner));
  try {
    Encoder::without_graphs(target_, stream).encode(submission);
  } catch (const Error& error) {
    // The encoder calls any refusal a lost device, but nothing has run.
    throw Error(Errc::Dispatch, error.what());
  }
}

std::optional<Fault> Capturer::take_fault() {
  std::lock_guard lock(mutex_);
  if (!log_) return std::nullopt;
  const std::optional<Fault> fault = log_->take(log_->ended() + 1);
  if (fault) ++log_->ended();
  return fault;
}

}  // namespace ferrule::cuda
