add_library(shardattn_base STATIC arena.cc mapping.cc)
target_link_libraries(shardattn_base PUBLIC
  absl::btree absl::cord absl::flat_hash_map absl::statusor absl::str_format absl::strings
  Threads::Threads)
