graft_layer(api graft_export graft_infer graft_train)
