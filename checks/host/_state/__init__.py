"""What `rdma` and `host` both read: adapters, the rise of counters, and recent log lines."""
