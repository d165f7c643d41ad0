// The one exception type of the native code. ferrule/errors.py maps each code to a Python class.
#pragma once

#include <cstdint>
#include <memory>
#include <sstream>
#include <stdexcept>
#include <string>

namespace ferrule {

enum class Errc : uint8_t {
  Type,         // a value of the wrong kind altogether
  Bind,         // bad slot, offset, scalar, dtype or owner
  Dispatch,     // bad grid, pipeline or range
  Compile,      // the backend's compiler or loader refused a kernel
  OutOfMemory,  //
  Kernel,       // a kernel failed a bounds check or an assertion, or a debug device refused it
  State,        // a closed object, or a forked child
  Unavailable,  // the backend or feature is missing here
  DeviceLost,   // a hardware or driver fault; the device is unusable afterwards
};

class Error : public std::runtime_error {
 public:
  Error(Errc code, const std::string& message, std::shared_ptr<void> origin = nullptr)
      : std::runtime_error(message), code_(code), origin_(std::move(origin)) {}
  Errc code() const { return code_; }
  // If the error is the user's own exception, as from Event.fail, the bindings' opaque handle to
  // that exception. Otherwise null.
  void* origin() const { return origin_.get(); }

 private:
  Errc code_;
  std::shared_ptr<void> origin_;
};

// The error with which work ended, or null if the work succeeded.
using Failure = std::shared_ptr<const Error>;

template <class... Parts>
[[gnu::noinline]] std::string concat(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// A message gives the value, the limit and the fix.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Errc code, const Parts&... parts) {
  throw Error(code, concat(parts...));
}

}  // namespace ferrule
