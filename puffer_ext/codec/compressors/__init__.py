"""General-purpose compressors, which run over a chunk as its second stage."""
