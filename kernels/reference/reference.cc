#include "kernels/reference/reference.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>

namespace shardattn::reference {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct HalfFormat {
  explicit HalfFormat(DType dtype)
      : fraction_bits(dtype == DType::kFloat16 ? 10 : 7),
        min_exponent(dtype == DType::kFloat16 ? -14 : -126) {}

  double Value(int bits) const {
    const int fraction = bits % (1 << fraction_bits);
    const int exponent = (bits & 0x7FFF) >> fraction_bits;
    const double sign = bits >= 0x8000 ? -1 : 1;
    if (exponent == 0x7FFF >> fraction_bits) return fraction == 0 ? sign * kInfinity : NAN;
    if (exponent == 0) return sign * std::ldexp(fraction, min_exponent - fraction_bits);
    return sign * std::ldexp(fraction + (1 << fraction_bits), exponent - 1 + min_exponent - fraction_bits);
  }

  std::vector<double> AllValues() const {
    std::vector<double> values(1 << 16);
    for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = Value(bits);
    return values;
  }

  double Round(double value) const {
    const double step = std::ldexp(1, std::max(std::ilogb(value), min_exponent) - fraction_bits);
    return std::nearbyint(value / step) * step;
  }

  int fraction_bits;
  int min_exponent;
};

double Float8Value(int code) {
  const int exponent = code / 8 % 16;
  const int fraction = code % 8;
  if (exponent == 15 && fraction == 7) return NAN;
  return (code >= 128 ? -1 : 1) *
         (exponent == 0 ? fraction / 512.0 : (8 + fraction) * (1 << exponent) / 1024.0);
}

void DecodeBlock(DType dtype, const std::byte* block, double scale, std::span<double> out) {
  for (int i = 0; i < 32; ++i) {
    const auto byte = static_cast<int>(block[2 + (dtype == DType::kQ8 ? i : i % 16)]);
    const int code = dtype == DType::kQ8 ? (byte + 128) % 256 - 128 : (i < 16 ? byte % 16 : byte / 16) - 8;
    out[i] = code * scale;
  }
}

void DecodeRow(TensorView tensor, int64_t row, std::span<double> out) {
  static const std::vector<double> kBFloat16 = HalfFormat(DType::kBFloat16).AllValues();
  static const std::vector<double> kFloat16 = HalfFormat(DType::kFloat16).AllValues();
  const auto [dtype, tokens, heads, dim] = tensor.shape;
  const std::byte* bytes = static_cast<const std::byte*>(tensor.data) + row * RowBytes(dtype, dim);
  if (dtype == DType::kFloat32) {
    std::copy_n(reinterpret_cast<const float*>(bytes), dim, out.begin());
  } else if (dtype == DType::kScaledInt16) {
    float scale = 0;
    std::memcpy(&scale, bytes + 2 * dim, sizeof scale);
    for (int64_t i = 0; i < dim; ++i) out[i] = reinterpret_cast<const int16_t*>(bytes)[i] * double{scale};
  } else if (dtype == DType::kFloat8 || dtype == DType::kScaledFloat8) {
    float scale = 1;
    if (dtype == DType::kScaledFloat8) std::memcpy(&scale, bytes + dim, sizeof scale);
    for (int64_t i = 0; i < dim; ++i) out[i] = Float8Value(static_cast<int>(bytes[i])) * scale;
  } else if (dtype == DType::kQ8 || dtype == DType::kQ4) {
    for (int64_t i = 0; i < dim; i += 32, bytes += dtype == DType::kQ8 ? 34 : 18)
      DecodeBlock(dtype, bytes, kFloat16[*reinterpret_cast<const uint16_t*>(bytes)], out.subspan(i));
  } else {
    const std::vector<double>& values = dtype == DType::kFloat16 ? kFloat16 : kBFloat16;
    for (int64_t i = 0; i < dim; ++i) out[i] = values[reinterpret_cast<const uint16_t*>(bytes)[i]];
  }
}

// [tokens, dim] of one head.
std::vector<double> DecodeHead(TensorView tensor, int64_t head) {
  const auto [dtype, tokens, heads, dim] = tensor.shape;
  std::vector<double> values(tokens * dim);
  for (int64_t token = 0; token < tokens; ++token) {
    DecodeRow(tensor, token * heads + head, std::span(values).subspan(token * dim, dim));
  }
  return values;
}

// Adds Σ softmax(logits)[i] · row(i) to `out` and returns the LSE. A logit of -inf is left out.
template <class RowAt>
double AddSoftmax(std::span<const double> logits, RowAt row, std::span<double> out) {
  if (std::ranges::all_of(logits, [](double logit) { return logit == -kInfinity; })) return -kInfinity;
  const double highest = std::ranges::max(logits);
  double total = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    if (logits[i] == -kInfinity) continue;
    const double weight = std::exp(logits[i] - highest);
    const double* values = row(i);
    for (size_t channel = 0; channel < out.size(); ++channel) out[channel] += weight * values[channel];
    total += weight;
  }
  for (double& value : out) value /= total;
  return highest + std::log(total);
}

std::vector<int32_t> KeyPositions(const Problem& problem) {
  std::vector<int32_t> positions(problem.k.shape.tokens);
  std::ranges::iota(positions, 0);
  auto next = positions.begin();
  for (const PositionRange range : problem.key_positions) {
    for (int32_t position = range.begin; position < range.end; ++position) *next++ = position;
  }
  return positions;
}

bool Sees(const Problem& problem, int64_t query, int64_t key) {
  const int64_t position = problem.position + query;
  if (problem.custom_mask.data != nullptr && problem.custom.begin <= key && key < problem.custom.end) {
    const auto* row = static_cast<const uint8_t*>(SliceTokens(problem.custom_mask, query, 1).data);
    return (row[(key - problem.custom.begin) / 8] >> (key - problem.custom.begin) % 8) % 2 == 1;
  }
  return (!problem.causal || key <= position) &&
         (problem.window == 0 || std::abs(position - key) < problem.window) &&
         (problem.chunk == 0 || key / problem.chunk == position / problem.chunk);
}

double Logit(const Problem& problem, int64_t head, int64_t distance, double product) {
  double logit = product * problem.scale * (problem.q_scales.empty() ? 1 : problem.q_scales[head]);
  if (problem.softcap > 0) logit = problem.softcap * std::tanh(logit / problem.softcap);
  return problem.slopes.empty() ? logit : logit - double{problem.slopes[head]} * std::abs(distance);
}

double Relative(double squares, double exact_squares) {
  return squares == 0 ? 0 : std::sqrt(squares / exact_squares);
}

}  // namespace

std::vector<double> Decode(TensorView tensor) {
  tensor.shape = {tensor.shape.dtype, tensor.shape.rows(), 1, tensor.shape.dim};
  return DecodeHead(tensor, 0);
}

State Attend(const Problem& problem) {
  const auto [dtype, queries, heads, dim] = problem.q.shape;
  const int64_t value_dim = problem.v.shape.dim;
  const int64_t group = heads / problem.k.shape.heads;
  const std::vector<int32_t> positions = KeyPositions(problem);
  const std::vector<double> q = Decode(problem.q);
  State state{std::vector<double>(queries * heads * value_dim), std::vector<double>(queries * heads)};
  const int64_t shared = problem.latent ? value_dim : 0;
  const std::vector<double> zeros(value_dim);
  std::vector<double> logits(positions.size() + 1);  // The last is the sink's.
  for (int64_t kv_head = 0; kv_head < problem.k.shape.heads; ++kv_head) {
    const std::vector<double> k = DecodeHead(problem.k, kv_head);
    const std::vector<double> v = DecodeHead(problem.v, kv_head);
    for (int64_t i = 0; i < queries * group; ++i) {
      const int64_t query = i / group;
      const int64_t head = kv_head * group + i % group;
      const int64_t row = query * heads + head;
      const double* q_row = &q[row * dim];
      for (size_t key = 0; key < positions.size(); ++key) {
        logits[key] = -kInfinity;
        if (!Sees(problem, query, positions[key])) continue;
        const double product =
            std::transform_reduce(q_row, q_row + shared, &v[key * value_dim], 0.0) +
            std::transform_reduce(q_row + shared, q_row + dim, &k[key * (dim - shared)], 0.0);
        logits[key] = Logit(problem, head, problem.position + query - positions[key], product);
      }
      logits.back() = problem.sinks.empty() ? -kInfinity : problem.sinks[head];
      state.lse[row] = AddSoftmax(
          logits, [&](size_t key) { return key < positions.size() ? &v[key * value_dim] : zeros.data(); },
          std::span(state.o).subspan(row * value_dim, value_dim));
    }
  }
  return state;
}

State Merge(std::span<const State> states) {
  State merged{std::vector<double>(states[0].o.size()), std::vector<double>(states[0].lse.size())};
  std::vector<double> logits(states.size());
  for (size_t row = 0; row < merged.lse.size(); ++row) {
    const size_t dim = merged.o.size() / merged.lse.size();
    for (size_t i = 0; i < states.size(); ++i) logits[i] = states[i].lse[row];
    merged.lse[row] = AddSoftmax(
        logits, [&](size_t i) { return &states[i].o[row * dim]; },
        std::span(merged.o).subspan(row * dim, dim));
  }
  return merged;
}

void ErrorMeter::Add(TensorView actual, std::span<const double> exact) {
  const std::vector<double> values = Decode(actual);
  if (values.size() != exact.size()) error_squares_ = NAN;
  const HalfFormat format(half_);
  for (size_t i = 0; i < std::min(values.size(), exact.size()); ++i) {
    exact_squares_ += exact[i] * exact[i];
    error_squares_ += std::pow(values[i] - exact[i], 2);
    rounding_squares_ += std::pow(format.Round(exact[i]) - exact[i], 2);
  }
}

void ErrorMeter::Add(const ErrorMeter& other) {
  exact_squares_ += other.exact_squares_;
  error_squares_ += other.error_squares_;
  rounding_squares_ += other.rounding_squares_;
}

double ErrorMeter::error() const { return Relative(error_squares_, exact_squares_); }

double ErrorMeter::rounding() const { return Relative(rounding_squares_, exact_squares_); }

}  // namespace shardattn::reference
