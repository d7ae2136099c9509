#include "server/cache/held_sequence.h"

#include <algorithm>
#include <ranges>

namespace shardattn {
namespace {

PositionRange PageRange(int32_t origin) { return {origin, origin + kPageTokens}; }

// The first of `pages` that is for `position` or a later one.
template <class Pages>
auto PageFrom(Pages& pages, int32_t position) {
  return std::ranges::partition_point(pages,
                                      [&](const auto& page) { return page.origin < PageOrigin(position); });
}

// Those of `pages` that are for any of `range`, which is not empty.
template <class Pages>
auto PagesIn(Pages& pages, PositionRange range) {
  return std::ranges::subrange(PageFrom(pages, range.begin), PageFrom(pages, PagesAround(range).end));
}

}  // namespace

HeldSequence::~HeldSequence() {
  // In reverse, so that the next sequence gets them in order: neighbouring pages read about 1% faster.
  for (const Page& page : std::views::reverse(pages_)) allocator_.Drop(page.number);
}

LayerSpans HeldSequence::SpansIn(PositionRange range) const {
  LayerSpans spans;
  spans.reserve(layers_.size());
  for (const SpanMap& layer : layers_) spans.push_back(layer.SpansIn(range));
  return spans;
}

int64_t HeldSequence::PagesNeeded(const Spans& spans) const {
  int64_t needed = 0;
  int32_t counted = 0;  // Two spans can share a page.
  for (const Span& span : spans) {
    const PositionRange range = PagesAround(span.range).Intersect({counted, kMaxPosition});
    if (range.empty()) continue;
    counted = range.end;
    needed += range.size() / kPageTokens - std::ranges::count_if(PagesIn(pages_, range), [&](Page page) {
                return !allocator_.shared(page.number);
              });
  }
  return needed;
}

void HeldSequence::Write(int32_t layer, const Spans& writes, PageWork& work) {
  for (const Span& write : writes) {
    const PositionRange range = PagesAround(write.range);
    auto page = PageFrom(pages_, range.begin);
    for (int32_t origin = range.begin; origin < range.end; origin += kPageTokens, ++page) {
      if (page == pages_.end() || page->origin != origin) {
        page = pages_.insert(page, {origin, allocator_.Take()});
      } else {
        MakeWritable(*page, work);
      }
      work.writes.emplace_back(page->number, write.range.Intersect(PageRange(origin)));
    }
  }
  if (!layers_[layer].Write(writes)) return;
  work.reuses_slots = true;
  const int32_t next_page = PagesAround(writes[0].range).end;
  if (pages_.back().origin >= next_page) FreeUnusedPages({next_page, kMaxPosition});
}

void HeldSequence::MakeWritable(Page& page, PageWork& work) {
  if (!allocator_.shared(page.number)) return allocator_.Unstamp(page.number);
  const int32_t own = allocator_.Take();
  for (int32_t layer = 0; layer < std::ssize(layers_); ++layer) {
    Spans runs;
    layers_[layer].RunsIn(PageRange(page.origin), runs);
    for (const Span& run : runs) work.copies.push_back({Tile(page.number, run.range), own, layer});
  }
  allocator_.Drop(std::exchange(page.number, own));
}

void HeldSequence::Read(const Spans& runs, std::vector<Tile>& tiles) const {
  for (const Span& run : runs) {
    const auto first = PageFrom(pages_, run.range.begin);
    const int32_t count = PagesAround(run.range).size() / kPageTokens;
    tiles.resize(tiles.size() + count);
    std::transform(first, first + count, tiles.end() - count,
                   [&](Page page) { return Tile(page.number, run.range.Intersect(PageRange(page.origin))); });
  }
}

bool HeldSequence::Erase(int32_t layer, const Spans& spans) {
  if (!layers_[layer].Erase(spans)) return false;
  FreeUnusedPages(spans.front().range.Hull(spans.back().range));
  return true;
}

void HeldSequence::Erase(const LayerSpans& layers) {
  for (size_t layer = 0; layer < layers.size(); ++layer) layers_[layer].Erase(layers[layer]);
  const PositionRanges pages = PagesOf(layers);
  if (!pages.empty()) FreeUnusedPages(pages.front().Hull(pages.back()));
}

Status HeldSequence::Graft(const HeldSequence& source, std::span<const ForkRequest::Layer> tips,
                           PageWork& work) {
  LayerSpans offered;
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    Spans& spans = offered.emplace_back(source.layers_[layer].SpansIn({0, tips[layer].length}));
    // A late call must not bring what the source has rewritten since.
    while (!spans.empty() && spans.back().epoch > tips[layer].epoch) spans.pop_back();
  }
  const LayerSpans wanted = Lacking(offered);
  const auto has_more = [&](int32_t origin) {
    LayerSpans own = SpansIn(PageRange(origin));
    for (size_t layer = 0; layer < own.size(); ++layer)
      own[layer] = Without(own[layer], offered[layer], SameEpoch);
    return HasTokens(own);
  };

  std::vector<Page> added;
  std::vector<Page> replacing;  // The source's pages where this sequence has another...
  std::vector<Page> differing;  // ...and those where that one has tokens which the source's lacks.
  int32_t needed = 0;
  auto own = pages_.begin();
  for (const PositionRange range : PagesOf(wanted)) {
    for (const Page& page : PagesIn(source.pages_, range)) {
      while (own != pages_.end() && own->origin < page.origin) ++own;
      if (own == pages_.end() || own->origin != page.origin) {
        added.push_back(page);
      } else if (own->number == page.number || !has_more(page.origin)) {
        replacing.push_back(page);
      } else {
        differing.push_back(page);
        needed += allocator_.shared(own->number) ? 1 : 0;
      }
    }
  }
  if (needed > allocator_.free())
    return Error(StatusCode::kResourceExhausted, "the fork needs ", needed, " free pages; release sequences");

  for (const Page& from : differing) MakeWritable(*PageFrom(pages_, from.origin), work);
  for (const Page& from : differing) {
    const Page& to = *PageFrom(pages_, from.origin);
    for (int32_t layer = 0; layer < std::ssize(layers_); ++layer) {
      for (const Span& span : wanted[layer]) {
        const PositionRange part = span.range.Intersect(PageRange(from.origin));
        if (!part.empty()) work.grafts.push_back({Tile(from.number, part), to.number, layer});
      }
    }
  }
  for (const Page& page : replacing)
    allocator_.Drop(std::exchange(PageFrom(pages_, page.origin)->number, allocator_.Share(page.number)));
  for (const Page& page : added) allocator_.Share(page.number);
  const auto middle = pages_.insert_range(pages_.end(), added);
  std::ranges::inplace_merge(pages_, middle, {}, &Page::origin);
  Record(wanted);
  return absl::OkStatus();
}

Offer HeldSequence::MakeOffer(int32_t from, int32_t tokens, Serials& serials) {
  const auto first = PageFrom(pages_, from);
  if (first == pages_.end()) return {};
  Offer offer{.range = {first->origin, std::min(first->origin + tokens, kMaxPosition)}};
  offer.holding.layers = SpansIn(offer.range);
  for (const Page& page : PagesIn(pages_, offer.range)) {
    if (IsFull(page.origin))
      offer.stamps.push_back({page.origin, allocator_.Stamp(page.number, serials.Next())});
  }
  return offer;
}

LayerSpans HeldSequence::Adopt(const Offer& offer) {
  const LayerSpans& offered = offer.holding.layers;
  for (const auto [origin, stamp] : offer.stamps) {
    // A stamp says nothing of a page in which this shard has later tokens than the offer.
    LayerSpans in_page(layers_.size());
    bool current = true;
    for (size_t layer = 0; layer < layers_.size(); ++layer) {
      int32_t tokens = 0;
      for (const Span& span : Within(offered[layer], PageRange(origin))) {
        tokens += layers_[layer].Surviving(in_page[layer].emplace_back(span)).range.size();
      }
      current &= tokens == kPageTokens;
    }
    if (!current) continue;

    const LayerSpans lacking = Lacking(in_page);
    auto page = PageFrom(pages_, origin);
    if (const std::optional<int32_t> known = allocator_.WithStamp(stamp)) {
      allocator_.Share(*known);
      if (page != pages_.end() && page->origin == origin) {
        allocator_.Drop(std::exchange(page->number, *known));
      } else {
        pages_.insert(page, {origin, *known});
      }
      Record(lacking);
    } else if (!HasTokens(lacking)) {
      allocator_.Stamp(page->number, stamp);
    }
  }
  return Lacking(offered);
}

LayerSpans HeldSequence::Lacking(const LayerSpans& offered) const {
  LayerSpans lacking;
  lacking.reserve(layers_.size());
  for (size_t layer = 0; layer < layers_.size(); ++layer)
    lacking.push_back(layers_[layer].Lacking(offered[layer]));
  return lacking;
}

bool HeldSequence::IsFull(int32_t origin) const {
  return std::ranges::all_of(layers_, [&](const SpanMap& layer) {
    Spans runs;
    layer.RunsIn(PageRange(origin), runs);
    return !runs.empty() && runs[0].range == PageRange(origin);
  });
}

// Their tokens are in place.
void HeldSequence::Record(const LayerSpans& layers) {
  bool replaced = false;
  for (size_t layer = 0; layer < layers.size(); ++layer) replaced |= layers_[layer].Write(layers[layer]);
  if (replaced) FreeUnusedPages({0, kMaxPosition});
}

void HeldSequence::FreeUnusedPages(PositionRange range) {
  range = PagesAround(range);
  LayerSpans runs(1);
  for (const SpanMap& layer : layers_) layer.RunsIn(range, runs[0]);
  const PositionRanges used = PagesOf(runs);
  auto next = used.begin();
  const auto unused = std::ranges::remove_if(PagesIn(pages_, range), [&](Page page) {
    while (next != used.end() && next->end <= page.origin) ++next;
    const bool in_use = next != used.end() && next->Contains(page.origin);
    if (!in_use) allocator_.Drop(page.number);
    return !in_use;
  });
  pages_.erase(unused.begin(), unused.end());
}

}  // namespace shardattn
