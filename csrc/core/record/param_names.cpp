#include "core/record/param_names.h"

#include <algorithm>

#include "core/base/error.h"

namespace ferrule {

void ParamNames::add(const std::string& name) {
  if (indices_.try_emplace(name, names_.size()).second) names_.push_back(name);
}

void ParamNames::truncate(size_t size) {
  for (; names_.size() > size; names_.pop_back()) indices_.erase(names_.back());
}

size_t ParamNames::index(std::string_view name) const {
  constexpr size_t kMaxLinearSearch = 8;
  if (size() <= kMaxLinearSearch) return std::ranges::find(names_, name) - names_.begin();
  const auto found = indices_.find(name);
  return found == indices_.end() ? size() : found->second;
}

std::vector<uint32_t> ParamNames::places_in(std::span<const std::string_view> given) const {
  if (std::ranges::equal(given, names_, std::equal_to())) return {};
  constexpr uint32_t kMissing = UINT32_MAX;
  std::vector<uint32_t> places(size(), kMissing);
  for (uint32_t place = 0; place < given.size(); ++place) {
    const size_t own = index(given[place]);
    if (own == size()) {
      fail(Errc::Bind, "the tape has no Param '", given[place], "'; its Params are: ", quoted());
    }
    places[own] = place;
  }
  for (size_t own = 0; own < size(); ++own) {
    if (places[own] != kMissing) continue;
    fail(Errc::Bind, "Param '", names_[own], "' has no value; pass each of ", quoted(),
         " by keyword");
  }
  return places;
}

std::string ParamNames::quoted() const {
  std::string text;
  for (const std::string& name : names_) text += concat(text.empty() ? "'" : ", '", name, "'");
  return text.empty() ? "none" : text;
}

}  // namespace ferrule
