#include "client/load/safetensors.h"

#include <filesystem>
#include <fstream>

#include "model/cache_spec.h"
#include "model/validate.h"
#include "nlohmann/json.hpp"

namespace shardattn::load {
namespace {

// The format's own limit.
constexpr uint64_t kMaxHeaderBytes = 100'000'000;

// A file is the header's size in 8 bytes, the header in JSON, then the tensors' bytes.
class Reader {
 public:
  Reader(const std::string& path, uint64_t size) : file_(path, std::ios::binary), size_(size) {}

  StatusOr<Safetensors> Read(const std::string& prefix) {
    if (!file_) return absl::ErrnoToStatus(errno, "cannot open it");
    uint64_t header_bytes = 0;
    if (!file_.read(reinterpret_cast<char*>(&header_bytes), sizeof header_bytes) ||
        header_bytes > std::min(kMaxHeaderBytes, size_ - sizeof header_bytes)) {
      return Invalid("it is not a safetensors file, or is cut short");
    }
    std::string text(header_bytes, '\0');
    file_.read(text.data(), std::ssize(text));
    data_start_ = sizeof header_bytes + header_bytes;

    Safetensors contents;
    for (const auto& [name, value] :
         nlohmann::json::parse(text).get<std::map<std::string, nlohmann::json>>()) {
      if (name == "__metadata__" && !value.is_null()) value.get_to(contents.metadata);
      if (!name.starts_with(prefix)) continue;
      ASSIGN_OR_RETURN(contents.tensors[name], ReadTensor(Quoted(name), value));
    }
    return contents;
  }

 private:
  StatusOr<HostTensor> ReadTensor(const std::string& name, const nlohmann::json& description) {
    const std::map<std::string, DType> dtypes = {
        {"F32", DType::kFloat32}, {"BF16", DType::kBFloat16}, {"F16", DType::kFloat16}};
    const auto dtype_name = description.at("dtype").get<std::string>();
    const auto extents = description.at("shape").get<std::vector<int64_t>>();
    const auto [begin, end] = description.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    if (!dtypes.contains(dtype_name))
      return Invalid(name, " has dtype ", Quoted(dtype_name), "; it must be F32, BF16 or F16");
    if (extents.size() != 3)
      return Invalid(name, " has ", extents.size(), " axes; it must be [tokens, heads, dim]");
    const TensorShape shape{dtypes.at(dtype_name), extents[0], extents[1], extents[2]};
    RETURN_IF_ERROR(ValidateShape(name.c_str(), shape));
    if (begin > end || end - begin != shape.bytes())
      return Invalid("the offsets of ", name, " do not match its shape");
    if (end > size_ - data_start_) return Invalid("it is cut short, within ", name);

    HostTensor tensor(shape);
    file_.seekg(static_cast<std::streamoff>(data_start_ + begin));
    if (!file_.read(static_cast<char*>(tensor.mutable_view().data),
                    static_cast<std::streamsize>(shape.bytes()))) {
      return absl::ErrnoToStatus(errno, "cannot read it");
    }
    return tensor;
  }

  std::ifstream file_;
  const uint64_t size_;
  uint64_t data_start_ = 0;
};

}  // namespace

StatusOr<Safetensors> Safetensors::Read(const std::string& path, const std::string& prefix) {
  try {
    StatusOr<Safetensors> contents = Reader(path, std::filesystem::file_size(path)).Read(prefix);
    return contents.ok() ? std::move(contents) : Invalid(path, ": ", contents.status().message());
  } catch (const std::filesystem::filesystem_error& error) {
    return Invalid(path, ": ", error.code().message());
  } catch (const nlohmann::json::exception& error) {
    return Invalid(path, ": its header is not that of a safetensors file: ", error.what());
  }
}

}  // namespace shardattn::load
