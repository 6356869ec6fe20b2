#include "runtime/engine_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <system_error>

#include "base/check.h"
#include "base/hash.h"
#include "base/parallel.h"

namespace cupola {
namespace {

namespace fs = std::filesystem;
using Entry = HostTensors::value_type;

constexpr auto kManifest = "manifest";
constexpr uint64_t kMostHeaderBytes = 100'000'000;  // The limit of safetensors itself.
constexpr int kMostNesting = 200;

std::string with_case(std::string_view text, int (*convert)(int)) {
  std::string result(text);
  for (char& c : result) c = static_cast<char>(convert(static_cast<unsigned char>(c)));
  return result;
}

/// Covers the name and the type too, which stand in the header.
std::string checksum(const Entry& entry) {
  const auto& [name, tensor] = entry;
  const std::string label = fmt::format("{} {}", name, tensor.type);
  return fmt::format("{:016x}", hash(tensor.bytes.view, hash(label)));
}

std::map<std::string, std::string> checksums(const HostTensors& tensors) {
  std::vector<const Entry*> entries;
  for (const Entry& entry : tensors) entries.push_back(&entry);
  std::vector<std::string> sums(entries.size());
  parallel_for(std::ssize(entries), [&](int64_t i) { sums[i] = checksum(*entries[i]); });
  std::map<std::string, std::string> by_name;
  for (size_t i = 0; i < entries.size(); ++i) by_name[entries[i]->first] = sums[i];
  return by_name;
}

Json parse(std::string_view text) {
  return Json::parse(text, [](int depth, Json::parse_event_t, Json&) {
    require<Error>(depth <= kMostNesting, "its JSON nests more than {} deep", kMostNesting);
    return true;
  });
}

HostTensor read_tensor(const std::string& name, const Json& entry, const Bytes& data) {
  const Ints shape = entry.at("shape");
  const auto [begin, end] = entry.at("data_offsets").get<std::array<uint64_t, 2>>();
  const Type type{parse_dtype(with_case(entry.at("dtype").get<std::string>(), std::tolower)),
                  to_shape(shape)};
  require<Error>(end <= data.view.size(), "it is cut short, within {:?}", name);
  require<Error>(begin <= end && type.bytes() == static_cast<int64_t>(end - begin),
                 "the size of {:?} does not fit its shape", name);
  return {type, data.part(begin, end - begin)};
}

EngineFile read_container(const Bytes& file) {
  uint64_t header_bytes = 0;
  require<Error>(!file.view.empty(), "it is empty");
  require<Error>(!file.view.starts_with("PK\3\4"),
                 "it is a zip archive, as torch.save and torch.export.save write. Load it with "
                 "PyTorch and give the model to cupola.compile");
  if (file.view.size() > sizeof header_bytes) {
    std::memcpy(&header_bytes, file.view.data(), sizeof header_bytes);
  }
  require<Error>(
      header_bytes > 0 && header_bytes <= kMostHeaderBytes && file.view[sizeof header_bytes] == '{',
      "it is not a file that cupola.save wrote");
  const size_t data_start = sizeof header_bytes + header_bytes;
  require<Error>(data_start <= file.view.size(), "it is cut short, within its header");

  Json header = parse(file.view.substr(sizeof header_bytes, header_bytes));
  const Json metadata = header.value("__metadata__", Json::object());
  header.erase("__metadata__");
  require<Error>(metadata.value("format", "") == "cupola",
                 "it holds weights but no engine. Load them into the model and compile that");
  const std::string version = metadata.at("version");
  require<Error>(version == std::to_string(kFormatVersion),
                 "it has format {}, and Cupola " CUPOLA_VERSION " reads format {}. Upgrade Cupola",
                 version, kFormatVersion);

  EngineFile result;
  const Bytes data = file.part(data_start, file.view.size() - data_start);
  for (const auto& [name, entry] : header.items())
    result.tensors[name] = read_tensor(name, entry, data);

  const auto manifest = result.tensors.extract(kManifest);
  require<Error>(
      manifest && checksum({kManifest, manifest.mapped()}) == metadata.value("checksum", ""),
      "its manifest is damaged. Copy the file again, or compile anew");
  result.manifest = parse(manifest.mapped().bytes.view);
  require<Error>(Json(checksums(result.tensors)) == result.manifest.at("checksums"),
                 "its tensors are damaged. Copy the file again, or compile anew");
  result.manifest.erase("checksums");
  return result;
}

}  // namespace

void write_engine_file(const fs::path& path, const EngineFile& file) {
  Json with_sums = file.manifest;
  with_sums["checksums"] = checksums(file.tensors);
  const Bytes text = Bytes::own(with_sums.dump());
  const Entry manifest{kManifest, {{DType::u8, {std::ssize(text.view)}}, text}};

  // Safetensors allows no gaps. With the widest elements first, each tensor is aligned anyway.
  std::vector<const Entry*> entries{&manifest};
  for (const Entry& entry : file.tensors) entries.push_back(&entry);
  std::ranges::stable_sort(entries, std::greater(),
                           [](const Entry* entry) { return size_of(entry->second.type.dtype); });

  Json header{{"__metadata__",
               {{"format", "cupola"},
                {"version", std::to_string(kFormatVersion)},
                {"checksum", checksum(manifest)}}}};
  std::vector<std::string_view> pieces(2);
  size_t end = 0;
  for (const Entry* entry : entries) {
    const auto& [type, bytes] = entry->second;
    header[entry->first] = {{"dtype", with_case(format_as(type.dtype), std::toupper)},
                            {"shape", type.shape},
                            {"data_offsets", {end, end + bytes.view.size()}}};
    end += bytes.view.size();
    pieces.push_back(bytes.view);
  }
  std::string header_text = header.dump();
  header_text.resize((header_text.size() + 7) / 8 * 8, ' ');
  const uint64_t header_bytes = header_text.size();
  pieces[0] = {reinterpret_cast<const char*>(&header_bytes), sizeof header_bytes};
  pieces[1] = header_text;

  try {
    require<EngineFileError>(!fs::exists(path) || fs::is_regular_file(path),
                             "cannot save to {}: it is not a regular file", path.string());
    replace_file(path, pieces, true);
  } catch (const std::system_error& error) {
    fail<EngineFileError>("cannot save to {}: {}. Any earlier file there is as it was.",
                          path.string(), error.code().message());
  }
}

EngineFile read_engine_file(const fs::path& path) {
  const auto refuse = [&](std::string_view cause) {
    return EngineFileError(fmt::format("cannot load {}: {}.", path.string(), cause));
  };
  try {
    return read_container(map_file(path));
  } catch (const std::system_error& error) {
    throw refuse(error.code().message());
  } catch (const Json::exception& error) {
    throw refuse(fmt::format("its header is damaged ({})", error.what()));
  } catch (const InternalError&) {
    throw refuse("its header is damaged");
  } catch (const Error& error) {
    throw refuse(error.what());
  }
}

}  // namespace cupola
