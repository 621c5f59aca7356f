graft_layer(model graft_ops graft_adapters)
