#include "proto/wire/status.h"

#include "model/missing.h"

namespace shardattn::wire {
namespace {

constexpr char kMissingTokensUrl[] = "type.googleapis.com/shardattn.v1.MissingTokens";

// At most, for a range or for what a sequence has besides its id and ranges.
constexpr size_t kBytesPerNumbers = 16;

}  // namespace

v1::Status ToProto(const Status& status, size_t max_bytes) {
  v1::Status proto;
  proto.set_code(status.raw_code());
  absl::string_view message = status.message();
  size_t end = std::min(message.size(), max_bytes / 3);
  while (end > 0 && end < message.size() && (message[end] & 0xC0) == 0x80)
    --end;  // Not within a UTF-8 character.
  proto.set_message(std::string(message.substr(0, end)));
  size_t bytes = end;
  v1::MissingTokens missing;
  for (const MissingTokens& tokens : GetMissing(status)) {
    bytes += tokens.sequence.size() + kBytesPerNumbers;
    if (bytes > max_bytes) break;
    v1::MissingTokens::Sequence& sequence = *missing.add_sequences();
    sequence.set_sequence(tokens.sequence);
    sequence.set_layer(tokens.layer);
    for (const PositionRange range : tokens.positions) {
      v1::PositionRange& positions = *sequence.add_positions();
      positions.set_begin(range.begin);
      positions.set_end(range.end);
      bytes += kBytesPerNumbers;
      if (bytes > max_bytes) break;
    }
  }
  if (missing.sequences_size() > 0) {
    v1::Status::Detail& detail = *proto.add_details();
    detail.set_type_url(kMissingTokensUrl);
    detail.set_value(missing.SerializeAsString());
  }
  return proto;
}

Status FromProto(const v1::Status& status) {
  Status result(status.code() == 0 ? StatusCode::kUnknown : static_cast<StatusCode>(status.code()),
                status.message());
  std::vector<MissingTokens> missing;
  for (const v1::Status::Detail& detail : status.details()) {
    v1::MissingTokens tokens;
    if (detail.type_url() != kMissingTokensUrl || !tokens.ParseFromString(detail.value())) continue;
    for (const v1::MissingTokens::Sequence& sequence : tokens.sequences()) {
      missing.push_back({sequence.sequence(), sequence.layer(), {}});
      for (const v1::PositionRange& range : sequence.positions())
        missing.back().positions.push_back({range.begin(), range.end()});
    }
  }
  AttachMissing(result, missing);
  return result;
}

}  // namespace shardattn::wire
