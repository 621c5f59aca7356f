graft_layer(generate graft_model)
