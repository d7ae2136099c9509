#include "model/pieces.h"

#include <random>

#include "base/arena.h"
#include "kernels/reference/host_tensor.h"
#include "model/validate.h"
#include "tests/support/matchers.h"

namespace shardattn::testing {
namespace {

// Each token of each entry, as (sequence, position).
std::vector<std::pair<std::string, int>> Tokens(const std::vector<Entry>& entries) {
  std::vector<std::pair<std::string, int>> tokens;
  for (const Entry& entry : entries) {
    for (int i = 0; i < entry.tokens; ++i) tokens.emplace_back(entry.sequence, entry.position + i);
  }
  return tokens;
}

TEST(PiecesTest, PiecesAreValidSmallAndAddUpToTheCall) {
  constexpr size_t kPieceBytes = 2000;
  const CacheSpec cache{"c", 1, 1, 8, 16, DType::kBFloat16, 1000};
  std::mt19937 random(1);
  for (int round = 0; round < 300; ++round) {
    AttendRequest request;
    int64_t tokens = 0;
    for (int i = static_cast<int>(random() % 6); i >= 0; --i) {
      const auto position = static_cast<int32_t>(random() % 50);
      const auto count = static_cast<int32_t>(random() % (random() % 2 == 0 ? 4 : 200));
      request.entries.push_back({std::to_string(i), position + count, position, count, 7, 3});
      tokens += count;
    }
    const auto draw = [&](int heads, int dim) {
      const HostTensor values = HostTensor::Random({cache.dtype, tokens, heads, dim}, random());
      return Tensor{values.shape(),
                    absl::Cord(std::string(Borrow(values.view().data, values.shape().bytes())))};
    };
    if (round % 3 != 0) request.q = draw(2, 8);
    if (round % 3 != 1) request.k = draw(1, 8);
    if (round % 3 != 1) request.v = draw(1, 16);

    Tensor q;
    Tensor v;
    std::vector<Entry> reads;
    std::vector<Entry> writes;
    for (const std::vector<Piece>& stage : Cut(request, cache, kPieceBytes)) {
      for (const auto& [piece, first_token] : stage) {
        ASSERT_OK(Validate(piece, cache));
        if (piece.v) {
          ASSERT_EQ(first_token, v.shape.tokens);
          ASSERT_LE(piece.k.value().bytes.size() + piece.v->bytes.size(), kPieceBytes);
          v.Append(*piece.v);
          for (const Entry& entry : piece.entries) {
            const bool continues = !writes.empty() && writes.back().sequence == entry.sequence;
            ASSERT_EQ(entry.previous_epoch, continues ? 7 : 3);
            writes.push_back(entry);
          }
        }
        if (piece.q) {
          ASSERT_EQ(first_token, q.shape.tokens);
          ASSERT_LE(StateBytes(piece.OutShape(cache)), kPieceBytes);
          q.Append(*piece.q);
          reads.append_range(piece.entries);
        }
      }
    }
    ASSERT_EQ(q.bytes, request.q.value_or(Tensor()).bytes);
    ASSERT_EQ(v.bytes, request.v.value_or(Tensor()).bytes);
    if (request.q) {
      ASSERT_EQ(Tokens(reads), Tokens(request.entries));
    }
    if (request.v) {
      ASSERT_EQ(Tokens(writes), Tokens(request.entries));
    }
  }
}

}  // namespace
}  // namespace shardattn::testing
