"""The `rdma` kind."""
