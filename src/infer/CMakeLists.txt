graft_layer(infer graft_model graft_data)
