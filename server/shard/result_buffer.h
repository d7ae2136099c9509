#pragma once

#include "base/arena.h"
#include "model/tensor.h"

namespace shardattn {

// Memory for an O and its LSE that a kernel can write.
class ResultBuffer {
 public:
  ResultBuffer() = default;

  // Takes `room` if the result fits it and the arena's device can reach it.
  static StatusOr<ResultBuffer> Allocate(Arena& arena, const TensorShape& shape, const Room& room) {
    const size_t size = StateBytes(shape);
    if (size <= room.bytes.size() && arena.Reaches(room.bytes.data())) return ResultBuffer(shape, room);
    ASSIGN_OR_RETURN(Buffer buffer, arena.Allocate(size));
    const std::span<std::byte> bytes(buffer.data(), size);
    return ResultBuffer(shape, {bytes, std::make_shared<Buffer>(std::move(buffer))});
  }

  std::byte* o(int64_t token = 0) const { return room_.bytes.data() + token * shape_.token_bytes(); }
  float* lse(int64_t token = 0) const {
    return reinterpret_cast<float*>(room_.bytes.data() + LseOffset(shape_)) + token * shape_.heads;
  }

  // Shares the memory.
  AttentionState state() const {
    return {{shape_, Share(o(), shape_.bytes(), room_.owner)},
            {LseShape(shape_), Share(lse(), LseShape(shape_).bytes(), room_.owner)}};
  }

 private:
  ResultBuffer(const TensorShape& shape, Room room) : shape_(shape), room_(std::move(room)) {}

  TensorShape shape_;
  Room room_;
};

}  // namespace shardattn
