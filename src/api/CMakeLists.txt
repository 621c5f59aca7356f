graft_layer(api graft_train)
