#include "proto/wire/merges.h"

#include "base/arena.h"
#include "model/validate.h"
#include "proto/wire/fields.h"
#include "shardattn/v1/merge.pb.h"

namespace shardattn::wire {
namespace {

constexpr int kStateOField = v1::MergeRequest::kOFieldNumber;
constexpr int kStateLseField = v1::MergeRequest::kLseFieldNumber;

using PositionProtos = google::protobuf::RepeatedPtrField<v1::Positions>;

// A state's convention cannot be told from its shape, so it must be declared.
StatusOr<LseFormat> DecodeStateLseFormat(const v1::LseFormat& proto, const TensorShape& shape) {
  RETURN_IF_ERROR(DecodeEnum("lse_format.base", proto.base(), LseBase::kTwo).status());
  RETURN_IF_ERROR(DecodeEnum("lse_format.layout", proto.layout(), LseLayout::kHeadsTokens).status());
  ASSIGN_OR_RETURN(const LseFormat format, DecodeResultLseFormat(proto));
  RETURN_IF_ERROR(Validate(format, shape));
  return format;
}

// `which` follows the fields' names in a message.
StatusOr<AttentionState> DecodeState(const std::string& which, const TensorShape& shape, LseFormat format,
                                     const absl::Cord& o_bytes, const absl::Cord& lse_bytes) {
  ASSIGN_OR_RETURN(Tensor o, MakeTensor(("o" + which).c_str(), shape, o_bytes));
  RETURN_IF_ERROR(MakeTensor(("lse" + which).c_str(), LseShape(shape), lse_bytes).status());
  std::vector<float> lse(shape.rows());
  CopyTo(lse_bytes, lse.data());
  return AttentionState{std::move(o), ImportLse({lse.data(), format, shape}, 0, shape.tokens)};
}

void AddState(const AttentionState& state, Frame& frame) {
  frame.tensors.push_back({kStateOField, state.o.bytes});
  frame.tensors.push_back({kStateLseField, state.lse.bytes});
}

void EncodeKey(const MergeKey& key, v1::MergeKey& proto) {
  proto.set_id(key.id);
  proto.set_step(key.step);
  proto.set_layer(key.layer);
}

MergeKey DecodeKey(const v1::MergeKey& proto) { return {proto.id(), proto.step(), proto.layer()}; }

void EncodePositions(const std::vector<Positions>& all, PositionProtos& protos) {
  for (const auto& [sequence, ranges] : all) {
    v1::Positions& proto = *protos.Add();
    proto.set_sequence(sequence);
    for (const PositionRange range : ranges) EncodeRange(range, *proto.add_ranges());
  }
}

std::vector<Positions> DecodePositions(const PositionProtos& protos) {
  std::vector<Positions> all;
  for (const v1::Positions& proto : protos) {
    all.push_back({proto.sequence(), {}});
    for (const v1::PositionRange& range : proto.ranges())
      all.back().ranges.push_back({range.begin(), range.end()});
  }
  return all;
}

}  // namespace

Frame Encode(const MergeCall& call) {
  v1::MergeRequest proto;
  EncodeShape(call.states[0].o.shape, *proto.mutable_o_shape());
  EncodeLseFormat({}, *proto.mutable_lse_format());
  EncodeLseFormat(call.out_lse_format, *proto.mutable_out_lse_format());
  proto.set_out_dtype(EncodeEnum<v1::DType>(call.out_dtype));
  Frame frame = ToFrame(proto);
  for (const AttentionState& state : call.states) AddState(state, frame);
  return frame;
}

StatusOr<MergeCall> DecodeMergeCall(const Frame& frame) {
  v1::MergeRequest proto;
  RETURN_IF_ERROR(ParseRequest(frame, proto));
  ASSIGN_OR_RETURN(const TensorShape shape, DecodeShape("o", proto.o_shape()));
  ASSIGN_OR_RETURN(const LseFormat format, DecodeStateLseFormat(proto.lse_format(), shape));
  ASSIGN_OR_RETURN(const auto out_dtype, DecodeOptionalEnum("out_dtype", proto.out_dtype(), kLastDType));
  MergeCall call{.states = {}, .out_dtype = out_dtype.value_or(shape.dtype), .out_lse_format = format};
  if (proto.has_out_lse_format()) {
    ASSIGN_OR_RETURN(call.out_lse_format, DecodeResultLseFormat(proto.out_lse_format()));
    RETURN_IF_ERROR(Validate(call.out_lse_format, shape));
  }

  const std::vector<absl::Cord> os = frame.RepeatedBytes(kStateOField);
  const std::vector<absl::Cord> lses = frame.RepeatedBytes(kStateLseField);
  if (os.size() != lses.size()) return Invalid("o has ", os.size(), " states, but lse has ", lses.size());
  RETURN_IF_ERROR(ValidateMerge(os.size(), shape, call.out_dtype));
  for (size_t i = 0; i < os.size(); ++i) {
    ASSIGN_OR_RETURN(call.states.emplace_back(),
                     DecodeState(absl::StrCat("[", i, "]"), shape, format, os[i], lses[i]));
  }
  return call;
}

Frame Encode(const Contribution& contribution) {
  const auto& [key, label, state] = contribution;
  v1::ContributeRequest proto;
  EncodeKey(key, *proto.mutable_key());
  proto.mutable_parts()->Add(label.parts.begin(), label.parts.end());
  proto.set_part(label.part);
  proto.set_row_order(label.row_order);
  EncodePositions(label.covers, *proto.mutable_covers());
  proto.set_consumers(label.consumers);
  EncodeShape(state.o.shape, *proto.mutable_o_shape());
  EncodeLseFormat({}, *proto.mutable_lse_format());
  Frame frame = ToFrame(proto);
  AddState(state, frame);
  return frame;
}

StatusOr<Contribution> DecodeContribution(const Frame& frame) {
  v1::ContributeRequest proto;
  RETURN_IF_ERROR(ParseRequest(frame, proto));
  ASSIGN_OR_RETURN(const TensorShape shape, DecodeShape("o", proto.o_shape()));
  ASSIGN_OR_RETURN(const LseFormat format, DecodeStateLseFormat(proto.lse_format(), shape));
  ASSIGN_OR_RETURN(AttentionState state,
                   DecodeState("", shape, format, frame.Bytes(kStateOField), frame.Bytes(kStateLseField)));
  return Contribution{DecodeKey(proto.key()),
                      {{proto.parts().begin(), proto.parts().end()},
                       proto.part(),
                       proto.row_order(),
                       DecodePositions(proto.covers()),
                       proto.consumers() == 0 ? 1 : proto.consumers()},
                      std::move(state)};
}

Frame Encode(const CollectRequest& request) {
  v1::CollectRequest proto;
  EncodeKey(request.key, *proto.mutable_key());
  proto.set_row_order(request.row_order);
  EncodePositions(request.expected, *proto.mutable_expected());
  if (request.out_dtype) proto.set_out_dtype(EncodeEnum<v1::DType>(*request.out_dtype));
  proto.mutable_sinks()->Add(request.sinks.begin(), request.sinks.end());
  return ToFrame(proto);
}

StatusOr<CollectCall> DecodeCollectCall(const Frame& frame) {
  v1::CollectRequest proto;
  RETURN_IF_ERROR(ParseRequest(frame, proto));
  CollectCall call{{DecodeKey(proto.key()), proto.row_order(), DecodePositions(proto.expected())}, {}};
  ASSIGN_OR_RETURN(call.request.out_dtype, DecodeOptionalEnum("out_dtype", proto.out_dtype(), kLastDType));
  call.request.sinks.assign_range(proto.sinks());
  ASSIGN_OR_RETURN(call.lse_format, DecodeResultLseFormat(proto.lse_format()));
  return call;
}

}  // namespace shardattn::wire
