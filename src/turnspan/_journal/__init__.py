"""The journal's storage: write, read, verify and index. Nothing here prints or sends."""
