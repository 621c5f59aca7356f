graft_layer(ops graft_backend)
