// Reads the small text files of /proc and /sys, which must work when memory has run out.
#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdint>
#include <optional>
#include <string_view>

namespace ferrule {

// It allocates nothing. A file that cannot be read is empty.
class SmallFile {
 public:
  explicit SmallFile(const char* path) noexcept {
    const int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0) return;
    const ssize_t count = read(file, bytes_, sizeof bytes_);
    close(file);
    if (count > 0) text_ = {bytes_, size_t(count)};
  }
  SmallFile(const SmallFile&) = delete;

  // The file's word `n`, from 0, as a number. Empty if the word is missing, or is "max" or "-1".
  std::optional<uint64_t> number(size_t n = 0) const {
    std::string_view rest = text_;
    while (n--) next_word(rest);
    return to_number(next_word(rest));
  }

  // In a file of "key value" lines, the value whose key is `prefix` + `name`, or 0.
  uint64_t value_of(std::string_view prefix, std::string_view name) const {
    for (std::string_view rest = text_; !rest.empty();) {
      const std::string_view word = next_word(rest);
      if (word.starts_with(prefix) && word.substr(prefix.size()) == name) {
        return to_number(next_word(rest)).value_or(0);
      }
    }
    return 0;
  }

 private:
  static std::string_view next_word(std::string_view& rest) {
    const std::string_view word = rest.substr(0, rest.find_first_of(" \n"));
    rest.remove_prefix(std::min(rest.find_first_not_of(" \n", word.size()), rest.size()));
    return word;
  }

  static std::optional<uint64_t> to_number(std::string_view word) {
    uint64_t value = 0;
    const auto error = std::from_chars(word.data(), word.data() + word.size(), value).ec;
    return error == std::errc() ? std::optional(value) : std::nullopt;
  }

  char bytes_[4096];
  std::string_view text_;
};

}  // namespace ferrule
