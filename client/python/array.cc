#include "client/python/array.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <new>

#include "absl/strings/str_join.h"
#include "client/gpu.h"
#include "model/validate.h"

namespace shardattn::python {
namespace {

using Code = nb::dlpack::dtype_code;

struct KnownType {
  ElementType element;
  const char* name;  // As NumPy and PyTorch call it.
  std::optional<DType> dtype;
};

constexpr KnownType kKnownTypes[] = {{Element(Code::Bfloat, 16), "bfloat16", DType::kBFloat16},
                                     {Element(Code::Float, 16), "float16", DType::kFloat16},
                                     {kFloat32, "float32", DType::kFloat32},
                                     {Element(Code::Float8_E4M3FN, 8), "float8_e4m3fn", DType::kFloat8},
                                     {kBool, "bool"}};

std::string NameOf(ElementType element) {
  const auto* known = std::ranges::find(kKnownTypes, element, &KnownType::element);
  if (known != std::end(kKnownTypes)) return known->name;
  constexpr const char* kFamilies[] = {"int", "uint", "float", "handle", "bfloat", "complex"};
  if (element.code < std::size(kFamilies)) return absl::StrCat(kFamilies[element.code], int{element.bits});
  return absl::StrCat("DLPack's type ", int{element.code}, " of ", int{element.bits}, " bits");
}

std::string Spell(ElementType element, std::span<const int64_t> shape) {
  return absl::StrCat(NameOf(element), " [", absl::StrJoin(shape, ", "), "]");
}

client::Gpu& GpuAt(int index) {
  static auto& opened = *new std::map<int, std::shared_ptr<client::Gpu>>;
  std::shared_ptr<client::Gpu>& gpu = opened[index];
  if (gpu == nullptr) gpu = Check(client::Gpu::Open(index));
  return *gpu;
}

void CopyOnStream(GpuStream stream, const void* from, void* to, size_t bytes) {
  client::Gpu& gpu = GpuAt(stream.device);
  Blocking([&] { return gpu.CopyAfter(stream.stream, from, to, bytes); });
}

// Aligned so that every library adopts it without a copy.
std::shared_ptr<void> AllocateOnHost(size_t bytes) {
  constexpr std::align_val_t kAlignment{256};
  return {::operator new(bytes, kAlignment), [](void* memory) { ::operator delete(memory, kAlignment); }};
}

// Packs the axes from `axis` on. Those from `dense` on lie together already, in `run` bytes.
struct Gather {
  void operator()(const std::byte* from, size_t axis = 0) {
    if (axis == dense) {
      std::memcpy(std::exchange(to, to + run), from, run);
      return;
    }
    const int64_t step = view.stride(axis) * static_cast<int64_t>(view.itemsize());
    for (int64_t i = 0; i < view.shape_ptr()[axis]; ++i) (*this)(from + i * step, axis + 1);
  }

  const nb::ndarray<nb::ro>& view;
  std::byte* to;
  size_t dense;
  size_t run;
};

nb::dlpack::dltensor TensorOf(const nb::ndarray<nb::ro>& view) {
  return {const_cast<void*>(view.data()),         {view.device_type(), view.device_id()},
          static_cast<int32_t>(view.ndim()),      view.dtype(),
          const_cast<int64_t*>(view.shape_ptr()), const_cast<int64_t*>(view.stride_ptr())};
}

// The first of the trailing axes that lie together, and their elements.
std::pair<size_t, size_t> DenseTail(const nb::dlpack::dltensor& tensor) {
  size_t axis = tensor.ndim;
  int64_t elements = 1;
  while (axis > 0 && (tensor.shape[axis - 1] == 1 || tensor.strides[axis - 1] == elements))
    elements *= tensor.shape[--axis];
  return {axis, elements};
}

}  // namespace

ElementType ElementOf(DType dtype) {
  const auto* known = std::ranges::find(kKnownTypes, dtype, &KnownType::dtype);
  return known == std::end(kKnownTypes) ? kByte : known->element;
}

std::optional<DType> DTypeOf(ElementType element) {
  const auto* known = std::ranges::find(kKnownTypes, element, &KnownType::element);
  return known == std::end(kKnownTypes) ? std::nullopt : known->dtype;
}

Array::Array(std::string name, nb::handle object, bool writable)
    : name_(std::move(name)), object_(nb::borrow(object)), library_(Library::Of(object)) {
  if (library_ == nullptr) RaiseWrongType(name_.c_str(), object, "a NumPy, PyTorch or DLPack array");
  Import(writable);
}

void Array::Import(bool writable) {
  const bool seen = library_->Peek(object_, writable, [this](const auto& tensor) { Describe(tensor); });
  // PyTorch's lazily negated views, which Peek() cannot tell, have gaps unless they are one element.
  if (!seen || !contiguous_ || size_ <= 1) Export(writable);
}

void Array::Export(bool writable) {
  const nb::object exported = library_->Call("export", object_);
  if (nb::isinstance<nb::str>(exported)) Raise(Invalid(name_, " ", nb::str(exported).c_str()));
  if (nb::ndarray<> view; writable && nb::try_cast(exported, view, /*convert=*/false)) {
    exported_ = nb::ndarray<nb::ro>(view);
  } else if (!nb::try_cast(exported, exported_, /*convert=*/false)) {
    Raise(Invalid(name_, " cannot be shared through DLPack; it must be a dense array of native numbers"));
  } else if (writable) {
    Raise(Invalid(name_, " is read-only; it must be writable"));
  }
  Describe(TensorOf(exported_));
  element_ = library_->NumPyType(object_).value_or(element_);
}

void Array::Describe(const nb::dlpack::dltensor& tensor) {
  element_ = tensor.dtype;
  shape_.assign(tensor.shape, tensor.shape + tensor.ndim);
  size_ = std::ranges::fold_left(shape_, size_t{1}, std::multiplies<size_t>());
  contiguous_ = size_ == 0 || tensor.strides == nullptr || DenseTail(tensor).first == 0;
  memory_ = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  const int device = tensor.device.device_type;
  if (device == nb::device::cuda::value || device == nb::device::cuda_managed::value) {
    gpu_index_ = tensor.device.device_id;
  } else if (device != nb::device::cpu::value && device != nb::device::cuda_host::value) {
    Raise(Invalid(name_, " is on DLPack's device type ", device, "; it must be on the CPU or a CUDA GPU"));
  }
  if (element_.lanes != 1 || element_.bits % 8 != 0) Refuse("of a type that takes whole bytes");
  if (tensor.data == nullptr && size_ > 0) Raise(Invalid(name_, " has no memory; it must be a dense array"));
}

Array Array::Input(std::string name, nb::handle object) {
  Array array(std::move(name), object, /*writable=*/false);
  if (array.contiguous_) return array;
  if (array.gpu_index_ >= 0) {
    array.object_ = array.library_->Call("contiguous", array.object_);
    array.Import(/*writable=*/false);
    if (!array.contiguous_) Raise(Invalid(array.name_, " is on a GPU and has gaps; it must be contiguous"));
    return array;
  }
  const nb::ndarray<nb::ro>& view = array.exported_;
  array.host_copy_ = std::make_unique_for_overwrite<std::byte[]>(array.bytes());
  const auto [dense, elements] = DenseTail(TensorOf(view));
  // Taking the GIL back can cost a whole time slice, so a short copy keeps it.
  constexpr size_t kShortBytes = 64 << 10;
  std::optional<WithoutGil> released;
  if (array.bytes() > kShortBytes) released.emplace();
  Gather{view, array.host_copy_.get(), dense,
         elements * view.itemsize()}(static_cast<const std::byte*>(view.data()));
  released.reset();
  return array;
}

Array Array::Output(std::string name, nb::handle object) {
  Array array(std::move(name), object, /*writable=*/true);
  if (!array.contiguous_) {
    Raise(Invalid(array.name_, " has strides [",
                  absl::StrJoin(std::span(array.exported_.stride_ptr(), array.shape_.size()), ", "),
                  "]; it must be contiguous, in row-major order"));
  }
  return array;
}

Array Array::Model(nb::handle object) {
  const nb::object model = object ? nb::borrow(object) : nb::module_::import_("numpy").attr("empty")(0);
  return {"like", model, /*writable=*/false};
}

Array Array::Another(std::string name, std::span<const int64_t> shape, ElementType element) const {
  nb::object object;
  if (contiguous_ && element == element_ && std::ranges::equal(shape, shape_))
    object = library_->EmptyLike(object_);
  if (!object.is_valid()) {
    const nb::object extents =
        shape.size() == 2 ? nb::make_tuple(shape[0], shape[1]) : nb::make_tuple(shape[0], shape[1], shape[2]);
    object = library_->Call("empty", object_, extents, NameOf(element).c_str());
  }
  if (!object.is_none()) return {std::move(name), object, /*writable=*/false};  // It is; asking costs time.

  const std::vector<size_t> sizes(std::from_range, shape);
  const size_t bytes = std::ranges::fold_left(sizes, size_t{element.bits} / 8, std::multiplies());
  using Memory = std::shared_ptr<void>;
  auto* memory =
      new Memory(gpu_index_ < 0 ? AllocateOnHost(bytes) : Check(GpuAt(gpu_index_).Allocate(bytes)));
  const nb::capsule owner(memory, [](void* owned) noexcept { delete static_cast<Memory*>(owned); });
  const int device = gpu_index_ < 0 ? nb::device::cpu::value : nb::device::cuda::value;
  Array array;
  array.name_ = std::move(name);
  array.object_ = object_;
  array.library_ = library_;
  array.exported_ = nb::ndarray<nb::ro>(nb::ndarray<>(memory->get(), sizes.size(), sizes.data(), owner,
                                                      nullptr, element, device, std::max(gpu_index_, 0)));
  array.Describe(TensorOf(array.exported_));
  array.own_memory_ = true;
  return array;
}

std::optional<GpuStream> Array::gpu() const {
  if (gpu_index_ < 0) return std::nullopt;
  return GpuStream{gpu_index_, library_->Stream(gpu_index_)};
}

void Array::WriteOnHost() {
  if (gpu_index_ >= 0) host_copy_ = std::make_unique_for_overwrite<std::byte[]>(bytes());
}

void Array::Download() {
  WriteOnHost();
  if (const auto stream = gpu()) CopyOnStream(*stream, memory_, data(), bytes());
}

nb::object Array::Finish() {
  if (host_copy_ != nullptr) CopyOnStream(*gpu(), data(), memory_, bytes());
  if (!own_memory_) return object_;
  return library_->Call("adopt", object_, nb::ndarray<nb::array_api>(exported_).cast());
}

void Array::Refuse(absl::string_view expected) const {
  Raise(Invalid(name_, " is ", Spell(element_, shape()), "; it must be ", expected));
}

void Array::Expect(ElementType element, std::span<const int64_t> shape, const char* axes) const {
  if (element_ != element || !std::ranges::equal(shape, this->shape()))
    Refuse(absl::StrCat(Spell(element, shape), ", as ", axes));
}

void Array::ExpectBeside(const Array& other) const {
  if (gpu_index_ == other.gpu_index_) return;
  const auto where = [](int index) { return index < 0 ? "the CPU" : absl::StrCat("cuda:", index); };
  Raise(Invalid(name_, " is on ", where(gpu_index_), ", but ", other.name_, " is on ",
                where(other.gpu_index_), "; a call's tensors must be on one device"));
}

void Array::ExpectApartFrom(const Array& other) const {
  const auto begin = reinterpret_cast<uintptr_t>(data());
  const auto other_begin = reinterpret_cast<uintptr_t>(other.data());
  if (std::max(begin, other_begin) < std::min(begin + bytes(), other_begin + other.bytes()))
    Raise(Invalid(name_, " shares memory with ", other.name_, "; it must have its own"));
}

TensorShape ShapeOf(const Array& array, const TensorShape* stored) {
  const std::span<const int64_t> extents = array.shape();
  if (extents.size() != 3) array.Refuse("[tokens, heads, dim]");
  TensorShape shape{DType::kFloat32, extents[0], extents[1], extents[2]};
  if (const std::optional<DType> dtype = DTypeOf(array.element())) {
    shape.dtype = *dtype;
  } else if (array.element() == kByte && stored != nullptr && !IsFloat(stored->dtype)) {
    const auto row_bytes = static_cast<int64_t>(RowBytes(stored->dtype, stored->dim));
    const int64_t expected[] = {shape.tokens, shape.heads, row_bytes};
    array.Expect(kByte, expected, "[tokens, heads, the bytes of a stored row]");
    shape = {stored->dtype, shape.tokens, shape.heads, stored->dim};
  } else {
    array.Refuse("bfloat16, float16, float32 or float8_e4m3fn");
  }
  Check(ValidateShape(array.name().c_str(), shape));
  return shape;
}

Array NewTensor(std::string name, const Array& model, const TensorShape& shape) {
  const ElementType element = ElementOf(shape.dtype);
  const int64_t extents[] = {
      shape.tokens, shape.heads,
      element == kByte ? static_cast<int64_t>(RowBytes(shape.dtype, shape.dim)) : shape.dim};
  return model.Another(std::move(name), extents, element);
}

}  // namespace shardattn::python
