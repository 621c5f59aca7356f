graft_layer(api graft_export graft_eval graft_config)
