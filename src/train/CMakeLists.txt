graft_layer(train graft_parallel graft_data graft_fabric)
