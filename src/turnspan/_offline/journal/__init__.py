"""Reading, verifying, indexing and pruning a journal. Nothing here prints or sends."""
