graft_layer(parallel graft_model)
