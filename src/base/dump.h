#pragma once

#include <functional>
#include <string>

namespace cupola {

/// Writes `text()` to the file `name` in the folder CUPOLA_DUMP, if that variable is set.
void dump(const std::string& name, const std::function<std::string()>& text);

}  // namespace cupola
