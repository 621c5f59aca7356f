graft_layer(generate graft_runtime)
