graft_layer(ops graft_backend graft_comm)
