"""Starting and stopping turnspan in a process."""
