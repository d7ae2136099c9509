#include "server/merge/whereabouts.h"

#include <algorithm>

namespace shardattn {

ShardMask Whereabouts::ShardsWith(std::optional<int32_t> layer) const {
  const auto holds = [](const SpanMap& spans) { return spans.first_position() < kMaxPosition; };
  ShardMask shards;
  for (const Holder& holder : holders_) {
    if (layer ? holds(holder.layers[*layer]) : std::ranges::any_of(holder.layers, holds))
      shards |= ShardMask::Of(holder.shard);
  }
  return shards;
}

Whereabouts::Location Whereabouts::Locate(ShardMask reachable, int32_t layer, Tip tip,
                                          PositionRange wanted) const {
  Location location;
  // From the last token back: each run names the epoch that the token before it must have.
  auto [end, epoch] = tip;
  while (end > wanted.begin) {
    const Holder* best = nullptr;
    Span best_run;
    for (const Holder& holder : holders_) {
      const std::optional<Span> run = holder.layers[layer].RunEndingAt(end);
      if (!run || run->epoch != epoch) continue;
      if (best == nullptr || std::pair(!reachable.Has(holder.shard), run->range.begin) <
                                 std::pair(!reachable.Has(best->shard), best_run.range.begin)) {
        best = &holder;
        best_run = *run;
      }
    }
    if (best != nullptr) {
      if (best_run.range.begin < wanted.end && !reachable.Has(best->shard)) {
        location.missing.push_back(best_run.range.Intersect(wanted));
      } else if (best_run.range.begin < wanted.end) {
        Span run = end <= wanted.end ? best_run : best->layers[layer].RunEndingAt(wanted.end).value();
        run.range = run.range.Intersect(wanted);
        location.runs.push_back({best->shard, run});
      }
      end = best_run.range.begin;
      epoch = best_run.previous_epoch;
      continue;
    }

    // A gap. It ends at the newest tokens that can come before it.
    Span below;
    for (const Holder& holder : holders_) {
      const std::optional<Span> span = holder.layers[layer].LastBefore(end, epoch);
      if (span && std::pair(span->epoch, span->range.end) > std::pair(below.epoch, below.range.end))
        below = *span;
    }
    location.missing.push_back({std::max(below.range.end, wanted.begin), end});
    end = below.range.end;
    epoch = below.epoch;
  }
  std::ranges::reverse(location.runs);
  if (!location.missing.empty()) location.missing = Union(std::move(location.missing));
  return location;
}

Status Whereabouts::CheckWrite(int32_t layer, const Span& write, bool resend) const {
  for (const Holder& holder : holders_) RETURN_IF_ERROR(holder.layers[layer].Check(write, resend));
  return absl::OkStatus();
}

void Whereabouts::Record(int shard, int32_t layer, Spans writes) {
  if (writes.empty()) return;
  SpanMap& spans = HolderFor(shard).layers[layer];
  // Acknowledgements can overtake each other.
  const auto stale = std::ranges::remove_if(
      writes, [&](const Span& write) { return !spans.Check(write, /*resend=*/true).ok(); });
  spans.Write({writes.begin(), stale.begin()});
}

bool Whereabouts::Erase(int shard, int32_t layer, const Spans& spans) {
  const auto holder = std::ranges::find(holders_, shard, &Holder::shard);
  return holder != holders_.end() && holder->layers[layer].Erase(spans);
}

void Whereabouts::Replace(int shard, const LayerSpans& layers, uint64_t ticket) {
  if (layers.empty() && !std::ranges::contains(holders_, shard, &Holder::shard)) return;
  Holder& holder = HolderFor(shard);
  if (ticket < holder.ticket) return;
  holder.ticket = ticket;
  holder.layers.assign(layers_, {});
  for (size_t layer = 0; layer < layers.size(); ++layer) {
    if (layer > 0 && layers[layer] == layers[layer - 1]) {
      holder.layers[layer] = holder.layers[layer - 1];
    } else {
      holder.layers[layer].Write(layers[layer]);
    }
  }
}

Whereabouts::Holder& Whereabouts::HolderFor(int shard) {
  const auto found = std::ranges::find(holders_, shard, &Holder::shard);
  return found != holders_.end() ? *found
                                 : holders_.emplace_back(Holder{shard, 0, std::vector<SpanMap>(layers_)});
}

}  // namespace shardattn
