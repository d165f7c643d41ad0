// The Params of one recording.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferrule {

// A set that keeps the order in which its names were first used.
class ParamNames {
 public:
  auto begin() const { return names_.begin(); }
  auto end() const { return names_.end(); }
  size_t size() const { return names_.size(); }
  bool empty() const { return names_.empty(); }

  void add(const std::string& name);
  // Keeps the first `size` names.
  void truncate(size_t size);
  // Refuses unless `given` is exactly these names, in any order. Returns a function from a name to
  // its place in `given`.
  auto match(std::span<const std::string_view> given) const {
    return [this, places = places_in(given)](std::string_view name) {
      return places.empty() ? index(name) : places[index(name)];
    };
  }

 private:
  // Where `name` comes in the order of first use, or `size()` if it is not here.
  size_t index(std::string_view name) const;
  // For each name here, its place in `given`. If the two orders are the same the result is empty,
  // which saves an allocation.
  std::vector<uint32_t> places_in(std::span<const std::string_view> given) const;
  std::string quoted() const;

  std::vector<std::string> names_;
  std::map<std::string, size_t, std::less<>> indices_;
};

}  // namespace ferrule
