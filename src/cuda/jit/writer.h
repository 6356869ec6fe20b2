#pragma once

#include <fmt/format.h>

#include <string>

namespace cupola::cuda {

/// Indented source text.
class Writer {
 public:
  template <class... Args>
  void line(fmt::format_string<Args...> format, Args&&... args) {
    text_.append(2 * depth_, ' ');
    fmt::format_to(std::back_inserter(text_), format, std::forward<Args>(args)...);
    text_ += '\n';
  }

  /// Writes `head` and, in braces after it, whatever `body` writes.
  template <class Body>
  void block(std::string_view head, const Body& body, std::string_view tail = "") {
    line("{}{}{{", head, head.empty() ? "" : " ");
    ++depth_;
    body();
    --depth_;
    line("}}{}", tail);
  }

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
  size_t depth_ = 0;
};

}  // namespace cupola::cuda
