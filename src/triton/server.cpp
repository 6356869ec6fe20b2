#include "triton/server.h"

#include "base/check.h"

namespace cupola::triton {

server::Error* error_of(const std::function<void()>& work) noexcept {
  using enum server::ErrorCode;
  try {
    work();
    return nullptr;
  } catch (const InputError& error) {
    return TRITONSERVER_ErrorNew(invalid_argument, error.what());
  } catch (const UnsupportedError& error) {
    return TRITONSERVER_ErrorNew(unsupported, error.what());
  } catch (const DeviceError& error) {
    return TRITONSERVER_ErrorNew(unavailable, error.what());
  } catch (const std::exception& error) {
    return TRITONSERVER_ErrorNew(internal, error.what());
  }
}

void log(server::LogLevel level, const std::string& message) {
  if (server::Error* error = TRITONSERVER_LogMessage(level, "cupola", 0, message.c_str())) {
    TRITONSERVER_ErrorDelete(error);
  }
}

void log_if(server::Error* error) {
  if (!error) return;
  log(server::LogLevel::error, TRITONSERVER_ErrorMessage(error));
  TRITONSERVER_ErrorDelete(error);
}

const char* server_name(DataType dtype) {
  switch (dtype) {
    case DataType::boolean: return "BOOL";
    case DataType::uint8: return "UINT8";
    case DataType::int8: return "INT8";
    case DataType::int16: return "INT16";
    case DataType::int32: return "INT32";
    case DataType::int64: return "INT64";
    case DataType::float16: return "FP16";
    case DataType::bfloat16: return "BF16";
    case DataType::float32: return "FP32";
    case DataType::float64: return "FP64";
    case DataType::float8_e4m3fn:
    case DataType::float8_e5m2: break;
  }
  fail<UnsupportedError>("Triton has no {}", name_of(dtype));
}

server::DataType server_type(DataType dtype) {
  return server::TRITONSERVER_StringToDataType(server_name(dtype));
}

}  // namespace cupola::triton
