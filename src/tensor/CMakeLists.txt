graft_layer(tensor graft_base)
