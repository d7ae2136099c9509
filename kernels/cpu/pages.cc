#include "kernels/cpu/pages.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/pages.cc"
#include "hwy/foreach_target.h"
#include "hwy/highway.h"
#include "kernels/formats.h"
#include "kernels/types/type_list.h"

HWY_BEFORE_NAMESPACE();
namespace shardattn::cpu::HWY_NAMESPACE {
namespace {

// One plane of one head of one tile, in its page and in a tensor.
struct Rows {
  Plane plane;
  const std::byte* head;
  PositionRange slots;
  const std::byte* outside;
  size_t token_bytes;
  const float* scale;
};

// With the types and the style as constants, the compiler turns ConvertRow()'s loops into vector code.
template <bool kToPool, PageStyle kStyle, DType kStored, DType kOutside>
[[gnu::flatten, gnu::noinline]] int64_t ConvertRows(Rows rows) {
  rows.plane.dtype = kStored;
  int64_t clamped = 0;
  for (int slot = rows.slots.begin; slot < rows.slots.end; ++slot, rows.outside += rows.token_bytes) {
    const CodedRow stored = CodedRow::InPage(rows.plane, rows.head, slot, kStyle);
    const CodedRow outside = CodedRow::InTensor(kOutside, rows.plane.dim, rows.outside, rows.scale);
    clamped += kToPool ? ConvertRow<OneThread>(outside, stored, rows.scale)
                       : ConvertRow<OneThread>(stored, outside, nullptr);
  }
  return clamped;
}

template <bool kToPool, PageStyle kStyle>
int64_t ConvertRows(const Rows& rows, DType outside_dtype) {
  using enum DType;
  int64_t clamped = 0;
  Types<kBFloat16, kFloat16, kScaledFloat8, kQ8, kQ4>::Choose(rows.plane.dtype, [&](auto stored) {
    const auto convert = [&](auto outside) { clamped = ConvertRows<kToPool, kStyle, stored, outside>(rows); };
    if (outside_dtype == stored) return convert(stored);
    if constexpr (kToPool) {
      if (outside_dtype == kFloat8) return convert(std::integral_constant<DType, kFloat8>());
    }
    if constexpr (!IsHalf(stored)) Types<kBFloat16, kFloat16>::Choose(outside_dtype, convert);
  });
  return clamped;
}

template <bool kToPool>
int64_t ConvertTile(const std::byte* pool, const PoolShape& shape, const RowLayouts& layouts,
                    const TileRows& tile) {
  const PoolLayout layout = shape.layout();
  int64_t clamped = 0;
  for (int head = 0; head < shape.kv_heads; ++head) {
    for (const int index : {PoolLayout::kKeys, PoolLayout::kValues}) {
      const auto [dtype, stride, scales] = layouts[index];
      const Rows rows{.plane = layout.planes[index],
                      .head = pool + layout.Offset(tile.layer, tile.tile.page(), head),
                      .slots = tile.tile.slots(),
                      .outside = tile.planes[index] + size_t{stride} * head,
                      .token_bytes = size_t{stride} * shape.kv_heads,
                      .scale = scales != nullptr ? scales + head : nullptr};
      clamped += index == PoolLayout::kKeys ? ConvertRows<kToPool, PageStyle::kTransposed>(rows, dtype)
                                            : ConvertRows<kToPool, PageStyle::kRows>(rows, dtype);
    }
  }
  return clamped;
}

}  // namespace

int64_t WriteTile(std::byte* pool, const PoolShape& shape, const RowLayouts& layouts, const TileRows& rows) {
  return ConvertTile<true>(pool, shape, layouts, rows);
}

void ReadTile(const std::byte* pool, const PoolShape& shape, const RowLayouts& layouts,
              const TileRows& rows) {
  ConvertTile<false>(pool, shape, layouts, rows);
}

}  // namespace shardattn::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardattn::cpu {

HWY_EXPORT(WriteTile);
HWY_EXPORT(ReadTile);

int64_t WriteTile(std::byte* pool, const PoolShape& shape, const RowLayouts& layouts, const TileRows& rows) {
  return HWY_DYNAMIC_DISPATCH(WriteTile)(pool, shape, layouts, rows);
}

void ReadTile(const std::byte* pool, const PoolShape& shape, const RowLayouts& layouts,
              const TileRows& rows) {
  HWY_DYNAMIC_DISPATCH(ReadTile)(pool, shape, layouts, rows);
}

}  // namespace shardattn::cpu
#endif
