#include "core/queue/fault.h"

#include "core/base/number.h"
#include "core/base/thread_id.h"

namespace ferrule {
namespace {

// An Error's message is a C string, which a NUL would end.
std::string escape_nul(const std::string& text) {
  std::string escaped;
  for (const char c : text) escaped += c ? std::string_view(&c, 1) : "\\x00";
  return escaped;
}

}  // namespace

const Pipeline* find_pipeline(const Batch& batch, uint32_t id) {
  for (const Command& command : batch.commands) {
    if (command.pipeline && command.pipeline->id == id) return command.pipeline;
  }
  for (const Submission& inner : batch.indirect) {
    if (const Pipeline* found = find_pipeline(*inner.batch, id)) return found;
  }
  return nullptr;
}

Error describe_fault(const Fault& fault, const Pipeline* pipeline) {
  if (pipeline && fault.site == Fault::kNoMemory) {
    return {
        Errc::OutOfMemory,
        concat("kernel '", pipeline->name, "': the system refused ", fault.limit,
               " bytes for a workgroup's variables; free other tensors or use a smaller group")};
  }
  if (!pipeline || fault.site - 1 >= pipeline->sites.size()) {
    return {Errc::Kernel,
            "a kernel overwrote the fault record; check the unchecked and native ones"};
  }
  const Site& site = pipeline->sites[fault.site - 1];
  const bool narrow = site.index_bits == 32;
  const Wide index = !site.is_signed ? Wide(narrow ? uint32_t(fault.index) : fault.index)
                                     : Wide(narrow ? int32_t(fault.index) : int64_t(fault.index));
  const std::string location = site.location.empty() ? "" : concat("\n  ", site.location);
  if (site.kind == Site::Kind::Assertion) {
    const std::string text = site.message.empty() ? "" : concat(": ", site.message);
    return {Errc::Kernel,
            escape_nul(concat("kernel '", pipeline->name, "': assertion failed in ",
                              describe_thread(fault.thread, fault.axes), text, location))};
  }
  if (site.kind == Site::Kind::Exponent) {
    return {
        Errc::Kernel,
        concat("kernel '", pipeline->name, "': an integer cannot be raised to the negative power ",
               Number::of(index), "; use a float base, as in 2.0 ** k", location)};
  }
  // For a vector access, `limit` counts the valid start indices: the array's length - width + 1.
  const std::string length = site.width > 1 && fault.limit == 0
                                 ? concat("under ", site.width)
                                 : concat(fault.limit + site.width - 1);
  const std::string width = site.width > 1 ? concat(" (", site.width, " elements from there)") : "";
  const std::string fix = pipeline->signature.origin == Origin::User
                              ? concat("guard the access or shrink the grid", location)
                              : "check the positions and token ids that the op was given";
  return {Errc::Kernel,
          concat("kernel '", pipeline->name, "': index ", Number::of(index), width,
                 " is out of bounds for ", site.array, ", whose length is ", length, "; ", fix)};
}

}  // namespace ferrule
