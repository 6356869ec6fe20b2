#pragma once

namespace cupola {

/// A hash of the sources that this library was built from. Cached tactics hold only for it.
extern const char* const kBuildId;

}  // namespace cupola
