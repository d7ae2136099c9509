#include "kernels/prefixes.h"

#include <algorithm>
#include <bit>
#include <tuple>
#include <utility>

namespace shardattn {
namespace {

// With more rows to a KV head than this, an entry is bound by its arithmetic, which sharing does not lessen.
constexpr int64_t kMaxRows = 64;

// A shorter stem costs more in states than it saves, and is left to be part of the longer ones after it.
constexpr int32_t kMinStemTiles = 4;

constexpr size_t kTermsBytes = sizeof(HeadTerms) * kMaxCallsPerLaunch * kMaxHeads;
constexpr size_t kAlignment = 256;

// An entry that may share, and how many of its first tiles all its queries see whole.
struct Member {
  int32_t entry;
  int32_t tiles;
};

struct Stem {
  std::vector<Member> members;
  int32_t first;  // Among each member's tiles.
  int32_t last;
};

uint64_t Bits(Tile tile) { return std::bit_cast<uint64_t>(tile); }

std::vector<Member> Candidates(const Batch& batch, int32_t group) {
  std::vector<Member> members;
  for (int32_t i = 0; i < std::ssize(batch.entries); ++i) {
    const BatchEntry& entry = batch.entries[i];
    if (entry.biased || entry.tiles < kMinStemTiles || entry.queries.empty() ||
        int64_t{entry.queries.size()} * group > kMaxRows) {
      continue;
    }
    const auto tiles = std::span(batch.tiles).subspan(entry.first_tile, entry.tiles);
    const PositionRange visible = batch.mask.VisibleToAll(entry.queries, entry.custom);
    if (tiles[0].positions().begin < visible.begin) continue;
    const auto end =
        std::ranges::partition_point(tiles, [&](Tile tile) { return tile.positions().end <= visible.end; });
    members.push_back({i, static_cast<int32_t>(end - tiles.begin())});
  }
  return members;
}

// Walks the tree of the members' tiles. A stem comes before those that follow from it.
std::vector<Stem> FindStems(const Batch& batch, std::vector<Member> all, int64_t max_tokens) {
  struct Branch {
    std::span<Member> members;
    int32_t taken;  // Tiles that stems already hold.
    int32_t equal;  // Tiles that the members are known to share.
  };
  const auto tiles_of = [&](Member member) {
    return batch.tiles.data() + batch.entries[member.entry].first_tile;
  };
  std::vector<Stem> stems;
  for (std::vector<Branch> open = {{all, 0, 0}}; !open.empty();) {
    const Branch branch = open.back();
    open.pop_back();
    const auto next = [&](Member member) {
      return std::tuple(member.tiles == branch.equal, batch.entries[member.entry].call,
                        member.tiles == branch.equal ? 0 : Bits(tiles_of(member)[branch.equal]));
    };
    std::ranges::stable_sort(branch.members, {}, next);
    for (auto rest = branch.members; !rest.empty() && rest[0].tiles > branch.equal;) {
      const auto members = rest.first(std::ranges::upper_bound(rest, next(rest[0]), {}, next) - rest.begin());
      rest = rest.subspan(members.size());
      if (members.size() == 1) continue;
      const Tile* first = tiles_of(members[0]);
      int32_t equal = members[0].tiles;
      int64_t tokens = 0;
      for (const Member member : members) {
        const Tile* own = tiles_of(member);
        const auto same = [](Tile a, Tile b) { return Bits(a) == Bits(b); };
        const int32_t limit = std::min(equal, member.tiles);
        equal = static_cast<int32_t>(
            std::mismatch(own + branch.equal, own + limit, first + branch.equal, same).first - own);
        tokens += batch.entries[member.entry].queries.size();
      }
      const bool worth = equal - branch.taken >= kMinStemTiles && tokens <= max_tokens;
      if (worth) {
        stems.push_back({{members.begin(), members.end()}, branch.taken, equal});
        max_tokens -= tokens;
      }
      open.push_back({members, worth ? equal : branch.taken, equal});
    }
  }
  return stems;
}

}  // namespace

CascadeMemory Cascade::Divide(std::byte* start) const {
  const auto take = [&](size_t bytes) {
    return std::exchange(start, start + CeilDiv(bytes, kAlignment) * kAlignment);
  };
  return {reinterpret_cast<HeadTerms*>(take(kTermsBytes)), take(gathered.size() * query_bytes),
          reinterpret_cast<float*>(take(state_tokens * token_values * sizeof(float))),
          reinterpret_cast<float*>(start)};
}

void Cascade::Redirect(std::span<CallIo> calls, bool for_stems, const CascadeMemory& memory) const {
  for (size_t i = 0; i < calls.size(); ++i) {
    const std::optional<int32_t> own_offset = own_offsets[i];
    if (!own_offset) continue;
    CallIo& call = calls[i];
    const ptrdiff_t offset = for_stems ? 0 : *own_offset;
    call.out = reinterpret_cast<std::byte*>(memory.values + offset * static_cast<ptrdiff_t>(token_values));
    call.lse = memory.lse + offset * stems.query_heads;
    call.out_dtype = DType::kFloat32;
    if (!for_stems) continue;
    call.q = memory.queries;
    if (call.heads != nullptr) call.heads = memory.terms + i * stems.query_heads;
  }
}

std::optional<Cascade> FindCascade(const Batch& batch, const PoolShape& shape, size_t min_bytes) {
  if (batch.entries.size() < 2 || shape.deterministic) return std::nullopt;
  Cascade cascade;
  cascade.query_bytes =
      static_cast<size_t>(batch.query_heads) * shape.head_dim * (batch.float8_queries ? 1 : 2);
  cascade.token_values = static_cast<size_t>(batch.query_heads) * shape.value_dim;
  const size_t state_bytes = (cascade.token_values + batch.query_heads) * sizeof(float);
  auto room = static_cast<int64_t>(CascadeMemory::kBytes - kTermsBytes - 2 * kAlignment);
  for (const BatchEntry& entry : batch.entries)
    room -= entry.queries.size() * static_cast<int64_t>(state_bytes);
  const std::vector<Stem> stems = FindStems(batch, Candidates(batch, batch.query_heads / shape.kv_heads),
                                            room / static_cast<int64_t>(state_bytes + cascade.query_bytes));
  size_t spared = 0;
  for (const Stem& stem : stems) spared += (stem.members.size() - 1) * (stem.last - stem.first);
  if (stems.empty() || spared * shape.layout().page_bytes < min_bytes) return std::nullopt;

  cascade.stems = {batch.query_heads, batch.float8_queries, {.causal = false}};
  cascade.rest = {batch.query_heads, batch.float8_queries, batch.mask, batch.entries};
  std::vector<std::vector<int32_t>> states(batch.entries.size());  // Of each entry's first query.
  for (const auto& [members, first, last] : stems) {
    const BatchEntry& leader = batch.entries[members[0].entry];
    const auto first_token = static_cast<int32_t>(cascade.gathered.size());
    for (const Member member : members) {
      BatchEntry& entry = cascade.rest.entries[member.entry];
      entry.first_tile += last - first;
      entry.tiles -= last - first;
      states[member.entry].push_back(static_cast<int32_t>(cascade.gathered.size()));
      for (int32_t i = 0; i < entry.queries.size(); ++i)
        cascade.gathered.push_back({entry.call, entry.first_token + i});
    }
    cascade.stems.entries.push_back(
        {.call = leader.call,
         .first_token = first_token,
         .queries = {0, static_cast<int32_t>(cascade.gathered.size()) - first_token},
         .first_tile = leader.first_tile + first,
         .tiles = last - first});
  }

  cascade.state_tokens = static_cast<int32_t>(cascade.gathered.size());
  for (size_t i = 0; i < batch.entries.size(); ++i) {
    const BatchEntry& entry = batch.entries[i];
    std::optional<int32_t>& offset = cascade.own_offsets[entry.call];
    if (!offset && !std::ranges::contains(cascade.stems.entries, entry.call, &BatchEntry::call)) continue;
    if (!offset) offset = cascade.state_tokens - entry.first_token;
    for (int32_t query = 0; query < entry.queries.size(); ++query) {
      cascade.joined.push_back({{entry.call, entry.first_token + query},
                                static_cast<int32_t>(cascade.links.size()),
                                static_cast<int32_t>(states[i].size()) + 1});
      for (const int32_t state : states[i]) cascade.links.push_back(state + query);
      cascade.links.push_back(cascade.state_tokens++);
    }
  }
  return cascade;
}

}  // namespace shardattn
