graft_layer(runtime graft_parallel)
