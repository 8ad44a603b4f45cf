"""What serving engines fuse, split and refuse."""
