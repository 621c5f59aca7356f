graft_layer(eval graft_generate graft_data)
