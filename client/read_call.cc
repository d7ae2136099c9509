#include "client/read_call.h"

#include "model/pieces.h"
#include "model/validate.h"
#include "proto/wire/messages.h"

namespace shardattn::client {
namespace {

// Below what a server would cut further, so that each request has one reply.
constexpr size_t kReadPieceBytes = size_t{1} << 20;

std::string DescribeShapes(const std::pair<TensorShape, TensorShape>& shapes) {
  const auto one = [](const TensorShape& shape) {
    return shape.dim == 0
               ? "none"
               : absl::StrCat(Name(shape.dtype), " [", shape.tokens, ", ", shape.heads, ", ", shape.dim, "]");
  };
  return absl::StrCat(one(shapes.first), " and ", one(shapes.second));
}

StatusOr<Fetch> FormOf(const CacheSpec& cache, int32_t tokens,
                       const std::pair<TensorShape, TensorShape>& shapes) {
  for (const Fetch form : {Fetch::k16Bit, Fetch::kAsStored}) {
    if (cache.FetchShapes(form, tokens) == shapes) return form;
  }
  return Invalid("k and v are ", DescribeShapes(shapes), "; cache ", Quoted(cache.name), " gives ",
                 DescribeShapes(cache.FetchShapes(Fetch::k16Bit, tokens)), ", or as stored ",
                 DescribeShapes(cache.FetchShapes(Fetch::kAsStored, tokens)));
}

void CopyInto(MutableTensorView all, int64_t first_token, const Tensor& piece) {
  if (!piece.bytes.empty())
    CopyTo(piece.bytes, static_cast<std::byte*>(all.data) + first_token * all.shape.token_bytes());
}

}  // namespace

Status Read(Connection& connection, const CacheSpec& cache, int32_t layer, const Entry& entry,
            MutableTensorView k, std::optional<MutableTensorView> v, std::optional<Duration> timeout) {
  const MutableTensorView values =
      v.value_or(MutableTensorView{{k.shape.dtype, k.shape.tokens, k.shape.heads, 0}});
  AttendRequest request;
  request.cache = cache.name;
  request.layer = layer;
  request.entries = {entry};
  ASSIGN_OR_RETURN(request.fetch, FormOf(cache, entry.tokens, {k.shape, values.shape}));
  RETURN_IF_ERROR(Validate(request, cache));
  if (entry.tokens > 0 && (k.data == nullptr || (v && v->data == nullptr)))
    return Invalid("k or v has no data");

  const Time deadline = connection.DeadlineFor(timeout);
  const int32_t step = FetchPieceTokens(cache, *request.fetch, kReadPieceBytes);
  static const std::string kMethod = wire::MethodPath(wire::kAttentionService, "ReadStream");
  const auto read_piece = [&](Lane& lane, size_t index) -> Task<Status> {
    const int32_t first = static_cast<int32_t>(index) * step;
    AttendRequest piece = request;
    piece.entries[0].position += first;
    const int32_t tokens = piece.entries[0].tokens = std::min(step, entry.tokens - first);
    const auto [k_shape, v_shape] = cache.FetchShapes(*request.fetch, tokens);
    const auto encode = [&](bool /*again*/) { return wire::EncodeRead(piece); };
    const wire::Transfer transfer{.reply_bytes = k_shape.bytes() + v_shape.bytes()};
    CO_ASSIGN_OR_RETURN(const wire::Frames frames,
                        co_await lane.Call(lane.ContextUntil(deadline), kMethod, encode, transfer));
    const StatusOr<wire::ReadPiece> reply = wire::DecodeReadPiece(frames[0]);
    if (!reply.ok() || !reply->tokens.k.Is(k_shape) || !reply->tokens.v.Is(v_shape))
      co_return absl::InternalError("the server's reply is cut short or has the wrong shape");
    CopyInto(k, first, reply->tokens.k);
    CopyInto(values, first, reply->tokens.v);
    co_return absl::OkStatus();
  };
  return connection.Run(
      [&](Lane& home) { return connection.Spread(home, CeilDiv(entry.tokens, step), read_piece); });
}

}  // namespace shardattn::client
