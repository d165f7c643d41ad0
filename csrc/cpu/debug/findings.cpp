#include "cpu/debug/findings.h"

#include "core/base/thread_id.h"

namespace ferrule::cpu::debug {
namespace {

// A heading and the line of source under it. A program that was built by hand has no lines.
std::string quote(const std::string& heading, const DebugSite& site) {
  return site.location.empty() ? "" : concat("\n", heading, ":\n  ", site.location);
}

// Whether a site's variable stands for an element of a local array, such as acc[3].
bool is_element(const DebugSite& site) { return site.variable.ends_with(']'); }

}  // namespace

uint64_t Findings::group_of(const Access& access) const {
  return access.thread / (launch_.group[0] * launch_.group[1] * launch_.group[2]);
}

// By its global id, with as many axes as the grid has.
std::string Findings::thread_name(const Access& access) const {
  uint64_t id[3], group = group_of(access), local = access.thread;
  for (int axis = 0; axis < 3; ++axis) {
    id[axis] = group % launch_.groups[axis] * launch_.group[axis] + local % launch_.group[axis];
    group /= launch_.groups[axis];
    local /= launch_.group[axis];
  }
  return describe_thread(id, axes_of(launch_));
}

std::string Findings::element_name(const Access& access) const {
  const BoundArray& array = arrays_[info_.site(access.site).array];
  std::string indices;
  uint64_t rest = access.element;
  for (size_t axis = array.extents.size(); axis--; rest /= array.extents[axis]) {
    indices = concat(axis ? ", " : "", rest % array.extents[axis], indices);
  }
  return concat(array.info->name, "[", indices, "]");
}

// As in "thread 3 wrote x[5]".
std::string Findings::action(const Access& access) const {
  const DebugSite& site = info_.site(access.site);
  if (site.kind == DebugSite::Kind::Variable) {
    const std::string name = site.variable.empty() ? "a variable"
                             : is_element(site)    ? site.variable
                                                   : concat("the variable '", site.variable, "'");
    return concat(thread_name(access), " read ", name);
  }
  const char* const verb = site.kind == DebugSite::Kind::Read    ? " read "
                           : site.kind == DebugSite::Kind::Write ? " wrote "
                                                                 : " atomically updated ";
  return concat(thread_name(access), verb, element_name(access));
}

std::string Findings::fix_for_race(const Access& first, const Access& second) const {
  const DebugSite &a = info_.site(first.site), &b = info_.site(second.site);
  if (a.array != b.array) {
    return concat("'", arrays_[a.array].info->name, "' and '", arrays_[b.array].info->name,
                  "' were given the same memory; pass tensors that do not overlap");
  }
  const bool same_group = group_of(first) == group_of(second);
  const char* const wait =
      same_group ? "put fr.barrier() between the two" : "make the later access in another dispatch";
  if (a.kind == DebugSite::Kind::Atomic || b.kind == DebugSite::Kind::Atomic) {
    return concat(wait, ", or make both atomic");
  }
  if (a.kind == b.kind) {
    const bool can_wait = same_group && first.site != second.site;
    return concat("let only one thread write each element, or ", can_wait ? wait : "use an atomic");
  }
  if (!a.location.empty() && a.location == b.location) {
    return concat("if threads update one element, use an atomic such as fr.atomic_add; otherwise ",
                  wait);
  }
  if (arrays_[a.array].info->space == DebugArray::Space::Shared) return wait;
  return concat(same_group ? "if the threads always share a workgroup, " : "", wait,
                "; or write to a separate tensor");
}

Error Findings::race(const Access& first, const Access& second) const {
  const char* const why = group_of(first) == group_of(second)
                              ? "with no barrier between"
                              : "from different workgroups, which no barrier or atomic orders";
  return {Errc::Kernel,
          concat("kernel '", pipeline_.name, "': race on ", element_name(second), ": ",
                 action(first), " and ", action(second), ", ", why, "; ",
                 fix_for_race(first, second), quote(action(first), info_.site(first.site)),
                 quote(action(second), info_.site(second.site)))};
}

Error Findings::unwritten(const Access& read, uint32_t use_site) const {
  const DebugSite &site = info_.site(read.site), &use = info_.site(use_site);
  const bool is_variable = site.kind == DebugSite::Kind::Variable;
  const char* fix = "a local array starts uninitialised, so write each element before it is read";
  if (is_variable && !is_element(site)) {
    fix = "give it a value on every path to this line";
  } else if (!is_variable && arrays_[site.array].info->space == DebugArray::Space::Shared) {
    fix = "shared memory starts uninitialised in each workgroup, so write the element first";
  }
  const std::string location = site.location.empty() ? "" : concat("\n  ", site.location);
  return {Errc::Kernel,
          concat("kernel '", pipeline_.name, "': ", action(read), ", which nothing wrote; ", fix,
                 location, use.location == site.location ? "" : quote("the value was used", use))};
}

Error Findings::no_memory(uint64_t nbytes) const {
  return {Errc::OutOfMemory,
          concat("kernel '", pipeline_.name, "': a debug device records each element that a ",
                 "dispatch touches, and memory ran out when that record had ", nbytes,
                 " bytes; debug it on a smaller grid")};
}

}  // namespace ferrule::cpu::debug
