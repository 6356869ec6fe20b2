#pragma once

#include <stdexcept>

namespace cupola {

/// The base of every exception that Cupola throws.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An argument is not what the engine was built for. Nothing has run.
class InputError : public Error {
 public:
  using Error::Error;
};

/// The model needs something that the engine cannot do.
class UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// An engine file cannot be written, read or trusted.
class EngineFileError : public Error {
 public:
  using Error::Error;
};

/// The GPU, its driver or one of its libraries is missing, or has failed.
class DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace cupola
