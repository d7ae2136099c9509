#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "kernels/device.h"
#include "model/requests.h"
#include "server/cache/span_map.h"
#include "server/cache/tombstones.h"

namespace shardattn {

// One shard's part of a cache: which page holds which tokens. It starts no work on the device.
//
// A page number serves all layers, so the layers of a step have equal batches and share a plan, and a full
// pool shows at the first layer of a step and not halfway through. Not thread-safe.
class PagedCache {
 public:
  static StatusOr<std::shared_ptr<PagedCache>> Create(const CacheSpec& spec, Device& device);
  PagedCache(CacheSpec spec, std::unique_ptr<Pool> pool) : spec_(std::move(spec)), pool_(std::move(pool)) {}

  const CacheSpec& spec() const { return spec_; }
  Pool& pool() const { return *pool_; }
  int32_t used_pages() const { return never_used_ - static_cast<int32_t>(free_pages_.size()); }

  // Whether all the writes of `request` may go ahead.
  Status CheckWrites(const ShardRequest& request) const;

  // Records a write that passed CheckWrites(), and appends the tiles that its tokens go to.
  // Returns whether slots that were in use are overwritten or freed.
  bool Write(const std::string& sequence, int32_t layer, const Span& write, std::vector<Tile>& tiles);

  // Appends the runs that it holds of the entry's keys, and their tiles.
  Status Read(const ShardEntry& entry, int32_t layer, Spans& runs, std::vector<Tile>& tiles) const;

  Holding List(const std::string& sequence) const;
  void Release(const std::string& sequence, Time now);

 private:
  struct Page {
    int32_t origin;  // The position of its first slot.
    int32_t number;
  };

  struct Sequence {
    std::vector<SpanMap> layers;
    std::vector<Page> pages;  // In position order. Each holds a token of some layer.
  };

  int32_t TakePage();
  void FreeUnusedPages(Sequence& sequence, int32_t from);

  const CacheSpec spec_;
  const std::unique_ptr<Pool> pool_;
  absl::flat_hash_map<std::string, Sequence> sequences_;
  Tombstones released_;
  std::vector<int32_t> free_pages_;
  int32_t never_used_ = 0;  // Pages from this number on are free too.
};

}  // namespace shardattn
