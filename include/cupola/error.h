#pragma once

#include <stdexcept>

#define CUPOLA_API [[gnu::visibility("default")]]

namespace cupola {

/// The base of every exception that Cupola throws.
class CUPOLA_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument is not what the engine was built for. Nothing has run.
class CUPOLA_API InputError : public Error {
 public:
  using Error::Error;
};

/// The model needs something that the engine cannot do.
class CUPOLA_API UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// An engine file cannot be written, read or trusted.
class CUPOLA_API EngineFileError : public Error {
 public:
  using Error::Error;
};

/// The GPU, its driver or one of its libraries is missing, or has failed.
class CUPOLA_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace cupola
