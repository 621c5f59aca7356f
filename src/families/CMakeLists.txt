graft_layer(families graft_tensor)
