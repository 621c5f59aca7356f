graft_layer(train graft_infer)
