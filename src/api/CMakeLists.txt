graft_layer(api graft_export graft_train)
