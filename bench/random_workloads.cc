#include "bench/random_workloads.h"

#include <random>
#include <ranges>

namespace shardattn::bench {
namespace {

constexpr size_t kDraws = 300;

// Larger draws would take long to store and to check, and show nothing new.
constexpr double kMaxFloorUs = 500;
constexpr size_t kMaxCacheBytes = 400'000'000;
constexpr int64_t kMaxSequenceValues = 1 << 26;
constexpr int64_t kMaxQueryValues = 1 << 26;

template <class T>
struct Weighted {
  double weight;
  T value;
};

const std::vector<Weighted<Workload>>& Models() {
  static const std::vector<Weighted<Workload>> kModels = {
      {6, {.heads = 32, .kv_heads = 8}},                                                  // Llama 8B
      {4, {.heads = 64, .kv_heads = 8}},                                                  // Llama 70B
      {1, {.heads = 128, .kv_heads = 8}},                                                 // Llama 405B
      {1, {.heads = 32, .kv_heads = 8, .head_dim = 64}},                                  // Llama 1B
      {1, {.heads = 40, .kv_heads = 8}},                                                  // Qwen 14B
      {2, {.heads = 28, .kv_heads = 4}},                                                  // Qwen 7B
      {2, {.heads = 64, .kv_heads = 4}},                                                  // Qwen 235B
      {1, {.heads = 32, .kv_heads = 8, .window = 4096}},                                  // Mistral 7B
      {1, {.heads = 16, .kv_heads = 8, .head_dim = 256, .window = 4096, .softcap = 50}},  // Gemma 2
      {1, {.heads = 16, .kv_heads = 8, .head_dim = 256}},                                 // Gemma 3 12B
      {1, {.heads = 32, .kv_heads = 16, .window = 1024}},                                 // Gemma 3 27B
      {2, {.heads = 64, .kv_heads = 8, .head_dim = 64, .sinks = true}},                   // gpt-oss
      {1, {.heads = 64, .kv_heads = 8, .head_dim = 64, .window = 128, .sinks = true}},
      {1, {.heads = 32, .kv_heads = 32, .head_dim = 96}},                     // Phi-3
      {1, {.heads = 32, .kv_heads = 32}},                                     // Llama 2 7B
      {0.5, {.heads = 32, .kv_heads = 32, .alibi = true}},                    // MPT
      {0.5, {.heads = 71, .kv_heads = 1, .head_dim = 64}},                    // Falcon 7B
      {3, {.heads = 128, .kv_heads = 1, .head_dim = 576, .value_dim = 512}},  // DeepSeek V3
      {1, {.heads = 128, .kv_heads = 128, .head_dim = 192, .value_dim = 128}}};
  return kModels;
}

class Dice {
 public:
  explicit Dice(int seed) : random_(seed) {}

  // Each doubling is as likely as any other.
  int Between(int low, int high) {
    return static_cast<int>(
        std::exp(std::uniform_real_distribution(std::log(low), std::log(high + 1))(random_)));
  }

  template <class T>
  T Choose(const std::vector<Weighted<T>>& choices) {
    const auto weights = choices | std::views::transform(&Weighted<T>::weight);
    return choices[std::discrete_distribution(weights.begin(), weights.end())(random_)].value;
  }

 private:
  std::mt19937 random_;
};

Workload Draw(Dice& dice) {
  enum Step : uint8_t { kDecode, kDrafts, kChunk, kPrompt };
  Workload workload = dice.Choose(Models());
  const int ranks = dice.Choose<int>({{4, 1}, {1, 2}, {1, 4}, {2, 8}});
  if (workload.heads % ranks == 0) {
    workload.heads /= ranks;
    workload.kv_heads = CeilDiv(workload.kv_heads, ranks);
  }
  workload.format =
      dice.Choose<DType>({{6, kDType}, {2, DType::kScaledFloat8}, {1, DType::kQ8}, {1, DType::kQ4}});
  if (workload.latent() && IsBlocks(workload.format)) workload.format = kDType;

  const auto step = dice.Choose<Step>({{10, kDecode}, {3, kDrafts}, {4, kChunk}, {3, kPrompt}});
  if (step != kDecode) workload.queries = step == kDrafts ? dice.Between(2, 8) : dice.Between(16, 8192);
  const int batch = dice.Between(1, step == kDecode || step == kDrafts ? 256 : 16);
  const int lengths = step == kPrompt ? 1 : std::min(batch, dice.Between(1, 6));
  const int longest = step == kPrompt ? 0 : dice.Between(256, 131072);
  for (int i = 0; i < lengths; ++i) {
    int cached = i == 0 ? longest : dice.Between(longest / 16, longest);
    if (workload.window > 0)
      cached = std::min(cached, workload.window + kPageTokens);  // As under keep_tokens.
    workload.sequences.emplace_back((batch + i) / lengths, cached + workload.queries);
  }
  return workload;
}

bool Affordable(const Workload& workload) {
  int64_t tokens = 0;
  int64_t queries = 0;
  for (const auto& [count, length] : workload.sequences) {
    if (int64_t{length} * workload.kv_heads * workload.head_dim > kMaxSequenceValues) return false;
    tokens += int64_t{count} * length;
    queries += int64_t{count} * workload.queries;
  }
  return tokens * workload.TokenBytes() <= kMaxCacheBytes && workload.FloorUs() <= kMaxFloorUs &&
         queries * workload.heads * workload.head_dim <= kMaxQueryValues;
}

}  // namespace

std::vector<Workload> RandomWorkloads(int seed) {
  Dice dice(seed);
  std::vector<Workload> workloads;
  while (workloads.size() < kDraws) {
    Workload workload = Draw(dice);
    workload.name = absl::StrFormat("random/%d/%03d", seed, workloads.size());
    if (Affordable(workload)) workloads.push_back(std::move(workload));
  }
  return workloads;
}

}  // namespace shardattn::bench
